"""The operator's settings. The chart writes them from its values."""

from importlib.metadata import version
from typing import Literal

from pydantic import Field

from deepspeed_operator.api.pod import Opaque, PodTemplate
from deepspeed_trainer.config.base import Model

_VERSION = version("dsjob")
_ANY_POD: Opaque = {"namespaceSelector": {}}


class NetworkPolicySettings(Model):
    """The NetworkPolicy peers that may reach a job's metrics and report ports."""

    enabled: bool = True
    scrapers: list[Opaque] = Field([_ANY_POD])
    operator: list[Opaque] = Field([])  # empty: it runs outside the cluster, at an unknown address


class JobSettings(Model):
    """Defaults and limits that apply to every job."""

    image: str = f"localhost/dsjob-trainer:{_VERSION}"
    runtime_image: str = f"localhost/dsjob-operator:{_VERSION}"
    gpu_resource_name: str = "nvidia.com/gpu"
    run_as_user: int | None = 1000
    hold_seconds: int = Field(60, ge=1)
    scrape_annotations: bool = True  # off with a PodMonitor, or pods would be scraped twice
    pod_template: PodTemplate = PodTemplate()
    network_policy: NetworkPolicySettings = NetworkPolicySettings()


class LeaseSettings(Model):
    """The Lease for leader election."""

    namespace: str
    name: str
    seconds: int = Field(15, ge=5)


class Settings(Model):
    """The contents of the file passed to `dsjob operator --settings`."""

    namespaces: list[str] = Field([])  # empty: all
    lease: LeaseSettings | None = None
    port: int | None = None  # of the probes and /metrics
    resync_seconds: int = Field(60, ge=1)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    jobs: JobSettings = JobSettings()
