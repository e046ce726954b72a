"""What only a cluster would refuse: mistakes in a job's metadata and in its parts of a pod."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from deepspeed_operator.api.problems import QUOTE_IT, Problem

GPU_RESOURCE = "nvidia.com/gpu"  # unless the chart names another

_POD_PARTS = {
    "envFrom": "List[V1EnvFromSource]",
    "volumes": "List[V1Volume]",
    "volumeMounts": "List[V1VolumeMount]",
}
_PLAIN = {"str": (str, "text"), "int": (int, "a whole number"), "bool": (bool, "true or false")}
_AMOUNTS = ("limits", "requests", "overhead", "sizeLimit", "divisor")
_QUANTITY = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?")
_LABEL = re.compile(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", re.ASCII)


def cluster_problems(body: dict[str, Any]) -> list[Problem]:
    metadata, spec = _mapping(body.get("metadata")), _mapping(body.get("spec"))
    return [*_of_metadata(metadata), *_of_spec(spec)]


def _of_metadata(metadata: dict[str, Any]) -> Iterator[Problem]:
    if others := {key: value for key, value in metadata.items() if key != "name"}:
        yield from _misfits(others, "V1ObjectMeta", ("metadata",))
    for key, value in _mapping(metadata.get("labels")).items():
        if isinstance(value, str) and not _LABEL.fullmatch(value):
            rule = "must be at most 63 letters, digits, '-', '_' and '.'"
            yield Problem(("metadata", "labels", key), rule)


def _of_spec(spec: dict[str, Any]) -> Iterator[Problem]:
    for field, kind in _POD_PARTS.items():
        if isinstance(spec.get(field), list):
            yield from _misfits(spec[field], kind, ("spec", field), whole=True)
    for number, variable in enumerate(spec["env"] if isinstance(spec.get("env"), list) else ()):
        source = _mapping(_mapping(variable).get("valueFrom"))
        yield from _misfits(source, "V1EnvVarSource", ("spec", "env", number, "valueFrom"), True)
    for field in ("workerTemplate", "launcherTemplate"):
        pod = _mapping(_mapping(spec.get(field)).get("spec"))
        yield from _misfits(pod, "V1PodSpec", ("spec", field, "spec"))
    for kind in ("limits", "requests"):
        amounts = _mapping(_mapping(spec.get("resources")).get(kind))
        yield from _misfits(amounts, "Dict[str, str]", where := ("spec", "resources", kind))
        if str(amounts.get(GPU_RESOURCE, gpus := spec.get("gpusPerWorker", 0))) != str(gpus):
            yield Problem((*where, GPU_RESOURCE), "ask for GPUs with spec.gpusPerWorker")


def _misfits(
    value: Any, kind: str, where: tuple[str | int, ...], whole: bool = False
) -> Iterator[Problem]:
    """`kind` is a type as Kubernetes' client names it. A template need not be `whole`."""
    if value is None or value == {} or kind in ("object", "datetime"):
        return
    if kind == "str" and any(part in _AMOUNTS for part in where[-2:]):
        if not _QUANTITY.fullmatch(str(value)):
            yield Problem(where, "must be a quantity, such as 2, 500m or 16Gi")
    elif kind in _PLAIN:
        wanted, words = _PLAIN[kind]
        if type(value) is not wanted:
            hint = f": {QUOTE_IT}" * (wanted is str and isinstance(value, int | float))
            yield Problem(where, f"must be {words}{hint}")
    elif not isinstance(value, list if kind.startswith("List[") else dict):
        yield Problem(where, f"must be a {'list' if kind.startswith('List[') else 'mapping'}")
    elif inner := re.fullmatch(r"(?:List\[|Dict\[str, )(.*)\]", kind):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            yield from _misfits(item, inner[1], (*where, key), whole)
    else:
        yield from _of_object(_mapping(value), kind, where, whole)


def _of_object(
    value: dict[str, Any], kind: str, where: tuple[str | int, ...], whole: bool
) -> Iterator[Problem]:
    from kubernetes.client import models  # it is slow, and most jobs have no such part

    model = getattr(models, kind)
    kinds = {model.attribute_map[name]: inner for name, inner in model.openapi_types.items()}
    for key, item in value.items():
        if key in kinds:
            yield from _misfits(item, kinds[key], (*where, key), whole)
        else:
            guess = "".join(
                f"; did you mean {k}?" for k in difflib.get_close_matches(key, kinds, 1)
            )
            yield Problem((*where, key), f"unknown field{guess}")
    for name, key in model.attribute_map.items() if whole else ():
        field = model.model_fields.get(name)
        if field and field.is_required() and key not in value:
            yield Problem((*where, key), "Field required")


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
