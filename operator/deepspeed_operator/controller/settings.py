"""The operator's settings. The chart writes them from its values."""

from importlib.metadata import version
from typing import Literal

from pydantic import Field

from deepspeed_operator.api.pod import Opaque, PodTemplate
from deepspeed_trainer.config.base import Model

_VERSION = version("dsjob")
LEASE_RENEWALS = 7  # within the Lease's duration
_ANY_POD: Opaque = {"namespaceSelector": {}}


class UnknownPreset(LookupError):
    """A job names a preset that the chart does not define."""


class NetworkPolicySettings(Model):
    """The NetworkPolicy peers that may reach a job's metrics and report ports."""

    enabled: bool = True
    scrapers: list[Opaque] = Field([_ANY_POD])
    operator: list[Opaque] = Field([])  # empty: it runs outside the cluster, at an unknown address


class QueueSettings(Model):
    """The ordering of jobs that have no gang scheduler."""

    enabled: bool = True
    autoscaling: bool | None = None  # None: if the nodes are a cloud provider's
    short_job_seconds: int = Field(600, ge=0)


class BadNodeSettings(Model):
    """How jobs avoid the nodes that they have found faulty."""

    exclude: bool = True  # False: even the job itself only prefers other nodes
    remember_seconds: int = Field(86400, ge=0)


class Preset(Model):
    """What a job gets by naming a pool in spec.preset."""

    image: str | None = None
    worker_template: PodTemplate = PodTemplate()
    launcher_template: PodTemplate = PodTemplate()


class JobSettings(Model):
    """Defaults and limits that apply to every job."""

    image: str = f"localhost/dsjob-trainer:{_VERSION}"
    runtime_image: str = f"localhost/dsjob-operator:{_VERSION}"
    gpu_resource_name: str = "nvidia.com/gpu"
    run_as_user: int | None = 1000
    hold_seconds: int = Field(60, ge=1)
    scrape_annotations: bool = True  # off with a PodMonitor, or pods would be scraped twice
    pod_template: PodTemplate = PodTemplate()
    presets: dict[str, Preset] = Field({})
    queue: QueueSettings = QueueSettings()
    bad_nodes: BadNodeSettings = BadNodeSettings()
    network_policy: NetworkPolicySettings = NetworkPolicySettings()
    lease: str | None = None  # for status.run.lease; the operator sets it from its own Lease

    def preset(self, name: str | None) -> Preset:
        """Return the preset of this name, or an empty one for None."""
        if name and name not in self.presets:
            known = ", ".join(sorted(self.presets)) or "none"
            raise UnknownPreset(f"spec.preset: the chart has no preset {name}. It has: {known}")
        return self.presets[name] if name else Preset()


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
