"""The DeepSpeedJob resource and its API names."""

from typing import Literal

from pydantic import ConfigDict

from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.api.policy import ObjectName
from deepspeed_operator.api.spec import Spec
from deepspeed_trainer.config.base import Model

GROUP = "dsjob.io"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "DeepSpeedJob"
PLURAL = "deepspeedjobs"


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: ObjectName
    namespace: str = "default"


class DeepSpeedJob(Model):
    """A DeepSpeedJob manifest."""

    api_version: Literal["dsjob.io/v1"]
    kind: Literal["DeepSpeedJob"]
    metadata: Metadata
    spec: Spec
    status: Opaque | None = None  # `kubectl get -o yaml` adds it
