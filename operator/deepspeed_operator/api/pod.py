"""The parts of a pod that a job can set. What Kubernetes may extend is left for it to check."""

from typing import Any, Self

from pydantic import Field, model_validator

from deepspeed_operator.api.policy import ObjectName
from deepspeed_trainer.config.base import Model, Text, refusal

MAIN_CONTAINER = "main"
CODE_ARCHIVE = "code-v1.tar.xz"  # a key of the Secret that spec.code names

Opaque = dict[str, Any]


class Variable(Model):
    """An environment variable, as in a pod."""

    name: str = Field(pattern=r"^[ -<>-~]+$")
    """Its name."""
    value: Text | None = None
    """Its value. $(NAME) stands for an earlier variable, and $$ for a dollar sign."""
    value_from: Opaque | None = None
    """Where its value comes from, as in a pod."""


class Resources(Model):
    """What each worker asks for, beside its GPUs."""

    requests: Opaque | None = None
    """As in a pod."""
    limits: Opaque | None = None
    """As in a pod."""
    claims: list[Opaque] | None = None
    """As in a pod. The claims themselves go in workerTemplate.spec.resourceClaims."""


class Storage(Model):
    """The volume that holds data and results. It is mounted at /storage on every worker."""

    claim_name: ObjectName
    """A PersistentVolumeClaim. Workers on several nodes need one that is ReadWriteMany."""


class Code(Model):
    """Files to unpack at /dsjob/code on every worker, which is then the default workingDir."""

    secret_name: ObjectName
    """A Secret with the key code-v1.tar.xz. `dsjob submit --code` makes one."""


class TemplateMetadata(Model):
    """Added to the pod's own."""

    labels: dict[str, str] | None = None
    """The pod's labels."""
    annotations: dict[str, str] | None = None
    """The pod's annotations."""


class PodTemplate(Model):
    """Merged over the pod that the operator makes, whose container is named main."""

    metadata: TemplateMetadata | None = None
    spec: Opaque | None = None
    """Any fields of a pod's spec."""

    def as_patch(self) -> Opaque:
        """Unlike as_json, it keeps the nulls that remove a default."""
        return {
            "metadata": self.metadata.as_json() if self.metadata else {},
            "spec": self.spec or {},
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        spec = self.spec or {}
        if spec.get("restartPolicy", "Never") != "Never":
            raise refusal("must be Never: spec.runPolicy decides on restarts", "spec.restartPolicy")
        containers = spec.get("containers", [])
        if not isinstance(containers, list) or not all(isinstance(c, dict) for c in containers):
            raise refusal("must be a list of containers", "spec.containers")
        for index, container in enumerate(containers):
            path = f"spec.containers[{index}]"
            if container.get("name") != MAIN_CONTAINER:
                if "image" not in container:
                    raise refusal(f"has no image. The job's own is named {MAIN_CONTAINER}", path)
            elif taken := sorted(container.keys() & {"image", "command", "args"}):
                raise refusal(f"set spec.{taken[0]} of the job instead", f"{path}.{taken[0]}")
        return self
