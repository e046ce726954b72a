"""The pod fields that a job can set. Those that Kubernetes may extend are validated by it."""

from typing import Any, Self

from pydantic import Field, model_validator

from deepspeed_operator.api.policy import ObjectName
from deepspeed_trainer.config.base import Model, Text, field_error

MAIN_CONTAINER = "main"
CODE_ARCHIVE = "code-v1.tar.xz"  # a key of the Secret that spec.code names

Opaque = dict[str, Any]


class Variable(Model):
    """An environment variable, as in a container."""

    name: str = Field(pattern=r"^[ -<>-~]+$")
    """Name of the variable."""
    value: Text | None = None
    """Value of the variable. $(NAME) expands to an earlier variable, and $$ to a dollar sign."""
    value_from: Opaque | None = None
    """Source of the value, such as a secretKeyRef, as in a container."""


class Resources(Model):
    """Compute resources of each worker. Request GPUs with gpusPerWorker."""

    requests: Opaque | None = None
    """Minimum resources of each worker, as in a container."""
    limits: Opaque | None = None
    """Maximum resources of each worker, as in a container."""
    claims: list[Opaque] | None = None
    """Resource claims that each worker uses. Define them in workerTemplate.spec.resourceClaims."""


class Storage(Model):
    """The volume that holds data and results. It is mounted at /storage on every worker."""

    claim_name: ObjectName
    """Name of a PersistentVolumeClaim. It must be ReadWriteMany if workers span nodes."""


class Code(Model):
    """Files to unpack at /dsjob/code on every worker, which is then the default workingDir."""

    secret_name: ObjectName
    """Name of a Secret with the key code-v1.tar.xz. `dsjob submit --code` creates one."""


class TemplateMetadata(Model):
    """Metadata to add to the pod."""

    labels: dict[str, str] | None = None
    """Labels to add to the pod."""
    annotations: dict[str, str] | None = None
    """Annotations to add to the pod."""


class PodTemplate(Model):
    """Overrides merged into the pod that the operator creates. Its container is named main."""

    metadata: TemplateMetadata | None = None
    spec: Opaque | None = None
    """Any fields of a PodSpec."""

    def as_patch(self) -> Opaque:
        """Return the template as a patch. Unlike as_json, keep the nulls that remove a default."""
        return {
            "metadata": self.metadata.as_json() if self.metadata else {},
            "spec": self.spec or {},
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        spec = self.spec or {}
        if spec.get("restartPolicy", "Never") != "Never":
            raise field_error(
                "must be Never: spec.runPolicy decides on restarts", "spec.restartPolicy"
            )
        containers = spec.get("containers", [])
        if not isinstance(containers, list) or not all(isinstance(c, dict) for c in containers):
            raise field_error("must be a list of containers", "spec.containers")
        for index, container in enumerate(containers):
            path = f"spec.containers[{index}]"
            if container.get("name") != MAIN_CONTAINER:
                if "image" not in container:
                    raise field_error(
                        f"has no image. The job's container is named {MAIN_CONTAINER}", path
                    )
            elif reserved := sorted(container.keys() & {"image", "command", "args"}):
                raise field_error(
                    f"set spec.{reserved[0]} of the job instead", f"{path}.{reserved[0]}"
                )
        return self
