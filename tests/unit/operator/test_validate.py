"""`dsjob validate`, `--set`, and what is generated from the models."""

import json

import jsonschema
import pytest
import yaml

from deepspeed_operator.api import manifest, reference, yaml_io
from deepspeed_operator.api.yaml_io import ManifestError
from deepspeed_operator.cli.formatting import as_yaml
from deepspeed_operator.cli.init import TEMPLATES
from deepspeed_operator.cli.manual import PAGES
from deepspeed_trainer.config.train import BUILT_IN
from tests.commands import dsjob
from tests.helpers import ROOT, job
from tests.mistakes import CLUSTER_MISTAKES, MISTAKES, with_mistake

EXAMPLES = sorted([*(ROOT / "examples").glob("*.yaml"), *TEMPLATES.glob("*.yaml")])
MANY = """\
kind: PersistentVolumeClaim
---
apiVersion: dsjob.io/v1
kind: DeepSpeedJob
metadata: {name: bad}
spec:
  wrokers: 2
  minWorkers: 3
  args: [x]
  env:
    - {name: A, value: "1"}
    - {name: B, value: y}
  workerTemplate:
    spec:
      nodeSelecter: {}
      hostNetwork: "true"
  train:
    gpt:
      model: {layres: 2, hidden: 128, heads: 3}
      data: {path: a}
    optimizer: {lr: 1e-3}
    stop: {steps: 1}
---
{apiVersion: dsjob.io/v1, kind: DeepSpeedJob, metadata: {name: good}, spec: {command: [a, 1:30]}}
"""


def problems(body, *settings):
    try:
        manifest.validate(yaml_io.Document(body, "f"), manifest.parse_changes(list(settings)))
    except ManifestError as error:
        return list(error.problems)
    return []


def test_all_problems_come_at_once_with_their_lines():
    assert dsjob("validate", "-", input=MANY, code=1).stdout.splitlines() == [
        "-: good is valid",
        "-:7: spec.wrokers: unknown field; did you mean workers?",
        "-:8: spec.minWorkers: must not be more than workers",
        "-:9: spec.args: needs command",
        "-:12: spec.env[1].value: Input should be a valid string: put it in quotes, or YAML takes "
        "it for a number or a boolean",
        "-:15: spec.workerTemplate.spec.nodeSelecter: unknown field; did you mean nodeSelector?",
        "-:16: spec.workerTemplate.spec.hostNetwork: must be true or false",
        "-:19: spec.train.gpt.model.layres: unknown field; did you mean layers?",
        "-:19: spec.train.gpt.model.hidden: must be a multiple of twice the heads, since rotary "
        "embeddings need an even head size",
    ]


@pytest.mark.parametrize("name", MISTAKES | CLUSTER_MISTAKES)
def test_one_mistake_is_reported_without_follow_on_errors(name):
    change, path = (MISTAKES | CLUSTER_MISTAKES)[name]
    messages = problems(with_mistake(change))
    assert messages[0].startswith(f"f: {path}: ")
    assert len(messages) == 1, messages


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"name": "Big"}, "metadata.name: String should match"),
        ({"lables": {}}, "did you mean labels?"),
        ({"labels": {"lr": 0.1}}, "metadata.labels.lr: must be a string"),
        ({"labels": {"lr": "a b"}}, "metadata.labels.lr: must be at most 63"),
    ],
)
def test_metadata_is_checked(metadata, expected):
    (messages,) = problems(job(command=["x"]) | {"metadata": {"name": "a"} | metadata})
    assert expected in messages


def test_every_example_and_template_is_valid_and_fits_the_schema():
    results = json.loads(dsjob("validate", "-o", "json", *EXAMPLES).stdout)
    assert [len(result["valid"]) for result in results] == [1] * len(EXAMPLES)
    schema = jsonschema.Draft202012Validator(json.loads(dsjob("validate", "--schema").stdout))
    schema.check_schema(schema.schema)
    for path in EXAMPLES:
        schema.validate(manifest.single_job(yaml_io.read(path), path).body)
    for name in ("misspelt-deep", "no-workers", "precision", "text-for-a-number"):
        assert not schema.is_valid(with_mistake(MISTAKES[name][0])), name


def test_every_built_in_workload_has_a_template():
    assert {path.stem for path in TEMPLATES.glob("*.yaml")} == {*BUILT_IN, "dpo"}


@pytest.mark.parametrize("name", PAGES)
def test_the_generated_docs_are_current(name):
    assert (ROOT / "docs" / name).read_text() == PAGES[name](), "run `make generate`"


def test_the_reference_reaches_the_deepest_fields():
    page = reference.markdown()
    for row in ("| `model.layers` | integer ≥ 1 and ≤ 1,024 |", "| `failureRules[].action` |"):
        assert row in page


@pytest.mark.parametrize(
    ("setting", "spec"),
    [
        ("workers=4", {"workers": 4}),
        ("spec.metrics.peakTflops=1e-3", {"metrics": {"peakTflops": 0.001}}),
        ("command[1]=a=b c", {"command": ["x", "a=b c"]}),
        ("args=[--lr, '1']", {"args": ["--lr", "1"]}),
        ("env[0].name=A", {"env": [{"name": "A"}]}),
        ("image=host:5000/a:1", {"image": "host:5000/a:1"}),
        (r"resources.limits.rdma\.io/hca=1", {"resources": {"limits": {"rdma.io/hca": 1}}}),
        ("output=null", {"output": None}),
    ],
)
def test_a_setting_changes_one_value(setting, spec):
    before = yaml_io.Document(job(command=["x"], output="o"), "f")
    after = manifest.validate(before, manifest.parse_changes([setting]))["spec"]
    assert after == {k: v for k, v in (before.body["spec"] | spec).items() if v is not None}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("workers", "expected path=value"),
        ("wrokers=1", "as set: spec.wrokers: unknown field; did you mean workers?"),
        ("workers=0", "as set: spec.workers: Input should be greater"),
        ("command[5]=a", "the list has 1 item(s)"),
        ("command.x=a", "the parent of x is not a mapping"),
        ("a..b=1", "expected a path"),
        ("args=[", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_explained(setting, expected):
    assert expected in problems(job(command=["x"]), setting)[0]


def test_text_that_looks_like_something_else_survives_being_printed():
    expected = [
        "y",
        "N",
        "no",
        "1e-3",
        "0o17",
        "1_000",
        "2026-01-01",
        "1:30",
        "=",
        "null",
        ".5",
        "é",
    ]
    printed = as_yaml({"words": expected, "numbers": [1e-7, 3]})
    for read in (yaml_io.parse(printed.encode(), "f")[0].body, yaml.safe_load(printed)):
        assert read == {"words": expected, "numbers": [1e-7, 3]}


def test_a_local_run_takes_y_and_n_as_text(tmp_path):
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(job(command=["x", "y", "n"])))
    assert manifest.load(file).spec.command == ["x", "y", "n"]
