"""The CustomResourceDefinition. `make generate` writes it to crds/ and to the chart."""

from collections.abc import Iterator

import yaml

from deepspeed_operator.api import resource
from deepspeed_operator.api.schema import Schema, structural, validation
from deepspeed_operator.api.spec import Spec
from deepspeed_operator.api.status import Status
from deepspeed_trainer.config.base import Cel

# The operator acts on these, or passes them on to the launcher. All others are baked into the pods.
_EDITABLE_WHILE_RUNNING = (
    "suspend",
    "activeDeadlineSeconds",
    "startDeadlineSeconds",
    "backoffLimit",
    "backoffResetSeconds",
    "failureRules",
    "firstStepDeadlineSeconds",
    "hangTimeoutSeconds",
)
_ALWAYS_EDITABLE = ("ttlSecondsAfterFinished", "cleanPodPolicy")

# The printer columns: name, type, JSON path and priority (1 shows only with `-o wide`).
_COLUMNS = (
    ("Phase", "string", ".status.phase", 0),
    ("Workers", "integer", ".status.workers", 0),
    ("Step", "integer", ".status.progress.step", 0),
    ("Loss", "number", ".status.progress.loss", 0),
    ("TFLOPS", "number", ".status.progress.tflops", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Position", "integer", ".status.queuePosition", 1),
    ("Restarts", "integer", ".status.restarts", 1),
    ("Goodput", "number", ".status.goodput", 1),
    ("Message", "string", ".status.message", 1),
)


def definition() -> Schema:
    spec = structural(Spec)
    spec["x-kubernetes-validations"] += map(validation, _immutable_fields(spec))
    schema = {
        "description": "Trains a model with DeepSpeed on a launcher pod and worker pods.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": structural(Status, describe_defaults=False),
        },
        "x-kubernetes-validations": list(map(validation, _immutable_once_finished())),
    }
    version = {
        "name": resource.VERSION,
        "served": True,
        "storage": True,
        "subresources": {
            "status": {},
            "scale": {"specReplicasPath": ".spec.workers", "statusReplicasPath": ".status.workers"},
        },
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path, **({"priority": 1} if wide else {})}
            for name, kind, path, wide in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{resource.PLURAL}.{resource.GROUP}",
            # Deleting the CRD would delete every job.
            "annotations": {
                "helm.sh/resource-policy": "keep",
                "argocd.argoproj.io/sync-options": "Delete=false,Prune=false",
            },
        },
        "spec": {
            "group": resource.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": resource.KIND,
                "plural": resource.PLURAL,
                "singular": resource.KIND.lower(),
                "shortNames": ["dsjob", "dsjobs"],
                "categories": ["all"],
            },
            "versions": [version],
        },
    }


def _immutable_fields(spec: Schema) -> Iterator[Cel]:
    policy = spec["properties"]["runPolicy"]["properties"]
    editable = ("workers", "runPolicy", *_EDITABLE_WHILE_RUNNING, *_ALWAYS_EDITABLE)
    paths = [name for name in spec["properties"] if name not in editable]
    paths += [f"runPolicy.{name}" for name in policy if name not in editable]
    for path in paths:
        yield Cel(_unchanged(path), "can't be changed: delete the job and apply it again", path)


def _immutable_once_finished() -> Iterator[Cel]:
    unfinished = "!(oldSelf.?status.?phase.orValue('') in ['Succeeded', 'Failed'])"
    for path in ("spec.workers", *(f"spec.runPolicy.{name}" for name in _EDITABLE_WHILE_RUNNING)):
        yield Cel(
            f"{unfinished} || ({_unchanged(path)})", "can't be changed: the job has finished", path
        )


def _unchanged(path: str) -> str:
    """Return a CEL rule that the field at `path` is unchanged.

    Comparing the optional values would be shorter, but the API server can't bound its cost.
    """
    has = ".?" + path.replace(".", ".?") + ".hasValue()"
    return f"self{has} == oldSelf{has} && (!self{has} || self.{path} == oldSelf.{path})"


def as_yaml() -> str:
    header = "# Generated from deepspeed_operator.api by `make generate`. Do not edit.\n"
    return header + yaml.dump(definition(), Dumper=_NoAnchors, sort_keys=False, width=100)


class _NoAnchors(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


if __name__ == "__main__":
    print(as_yaml(), end="")
