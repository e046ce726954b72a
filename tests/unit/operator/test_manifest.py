"""Reading a job's file."""

import json

import pytest
import yaml

from deepspeed_operator.api import crd, manifest
from deepspeed_operator.api.manifest import ManifestError
from deepspeed_operator.api.spec import Spec
from tests.helpers import ROOT, SAMPLES
from tests.mistakes import MISTAKES, with_mistake

CLEAN = (ROOT / "examples" / "tiny-gpt.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def loaded(contents):
        path = tmp_path / "job.yaml"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return manifest.load(path)

    return loaded


@pytest.mark.parametrize(("change", "path"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_rejected_with_its_path(load, change, path):
    with pytest.raises(ManifestError) as error:
        load(json.dumps(with_mistake(change)))
    assert f"job.yaml:1: {path}: " in str(error.value)


def test_all_mistakes_are_reported_at_once_with_a_suggestion(load):
    with pytest.raises(ManifestError) as error:
        load(CLEAN.replace("layers", "layres").replace("workers: 2", "workers: 0"))
    assert "spec.train.gpt.model.layres: unknown field; did you mean layers?" in str(error.value)
    assert "spec.workers: Input should be greater than or equal to 1" in str(error.value)


SAVED = {
    "BOM and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "exponents": CLEAN.replace("0.001", "1e-3").replace("steps: 200", "steps: 2e2"),
    "an empty field": CLEAN + "  env:\n",
    "beside its claim": f"---\nkind: PersistentVolumeClaim\n---\n{CLEAN}---\n",
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
}


@pytest.mark.parametrize("contents", SAVED.values(), ids=SAVED)
def test_encodings_and_yaml_variants_load_the_same(load, contents):
    assert load(contents) == load(CLEAN)


BOMB = "kind: DeepSpeedJob\na0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
UNREADABLE = {
    "empty": ("", "expected one DeepSpeedJob, found none"),
    "another kind": ("kind: MPIJob", "found MPIJob"),
    "a tab": ("a:\n\tb: 1", "job.yaml:2: not valid YAML: it has a tab"),
    "a key twice": (CLEAN + "  workers: 3\n", "the key 'workers' appears twice"),
    "too large": ("#" * (4 << 20), "larger than 3 MiB"),
    "too deep": ("[" * 5000, "nested too deeply"),
    "aliases of aliases": (BOMB, "too large once its aliases are expanded"),
}


@pytest.mark.parametrize(("contents", "expected"), UNREADABLE.values(), ids=UNREADABLE)
def test_an_unreadable_file_is_explained(load, contents, expected):
    with pytest.raises(ManifestError, match=expected):
        load(contents)


def config_of(text):
    return json.loads(Spec(command=["x"], deepspeedText=text).deepspeed_config())


def test_a_config_is_read_as_deepspeed_reads_it():
    assert config_of('\ufeff{\r\n // why\r\n "a": 1e-3,\r\n "b": [1,],\r\n}') == {
        "a": 0.001,
        "b": [1],
    }


@pytest.mark.skipif(not SAMPLES.exists(), reason="the sample configs are absent")
def test_real_world_configs_arrive_unchanged():
    paths = list(SAMPLES.glob("deepspeed-configs/*.json"))
    assert paths
    for path in paths:
        assert config_of(path.read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("copy", ["crds", "charts/dsjob/files"])
def test_the_crd_has_not_drifted_from_the_models(copy):
    assert (ROOT / copy / "deepspeedjobs.yaml").read_text() == crd.as_yaml(), "run `make generate`"


def test_the_crd_fits_client_side_apply_and_explains_every_field():
    def check(schema, path):
        assert "default" not in schema, path
        for name, field in schema.get("items", schema).get("properties", {}).items():
            assert field.get("description"), f"{path}.{name}"
            check(field, f"{path}.{name}")

    definition = crd.definition()
    assert len(json.dumps(definition)) < 256 << 10
    for part in ("spec", "status"):
        check(
            definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"][part], part
        )
