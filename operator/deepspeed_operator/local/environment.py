"""Do locally what the kubelet does for a worker: set its variables, GPUs and command."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping

from deepspeed_operator.api.spec import Spec
from deepspeed_operator.errors import BadInput

_REFERENCE = re.compile(r"\$(\$|\(([^)]*)\))")

# A local job's traffic stays on this machine, which may have no other interface.
_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}


class CannotRunHere(BadInput):
    """The job can't run on this machine."""


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Expand as Kubernetes does: $(NAME) if it is defined, and $$ to a dollar sign."""
    return _REFERENCE.sub(lambda m: "$" if m[1] == "$" else variables.get(m[2], m[0]), text)


def job_variables(spec: Spec, base: Mapping[str, str]) -> dict[str, str]:
    """Return `base` plus spec.env. A `valueFrom` variable comes from the caller's environment."""
    variables = dict(base)
    for variable in spec.env or ():
        if variable.value_from is None:
            variables[variable.name] = expand(variable.value or "", variables)
        elif variable.name in os.environ:
            variables[variable.name] = os.environ[variable.name]
    return variables


def machine_variables() -> dict[str, str]:
    """Return the environment that every local process starts from."""
    # dsjob's own python and mpiexec come first, even if its environment is not activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    return {**_LOOPBACK, **os.environ, "PATH": path}


def assign_gpus(spec: Spec, gpus: list[str]) -> list[str]:
    """Split the GPUs among the workers, and return each one's CUDA_VISIBLE_DEVICES."""
    per_worker = spec.gpus_per_worker
    if len(gpus) < spec.workers * per_worker:
        raise CannotRunHere(
            f"spec.gpusPerWorker: the job needs {spec.workers * per_worker} GPU(s), and this "
            f"machine has {len(gpus)}. Lower it or spec.workers; 0 trains on the CPU."
        )
    return [
        ",".join(gpus[worker * per_worker : (worker + 1) * per_worker])
        for worker in range(spec.workers)
    ]


def visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(query, capture_output=True, text=True, check=False)
    return result.stdout.split() if result.returncode == 0 else []


def cluster_only_fields(spec: Spec) -> list[str]:
    """Return the fields that would affect the ranks on a cluster, but are ignored locally."""
    fields: dict[str, object] = {
        "image": spec.image,
        "envFrom": spec.env_from,
        "volumeMounts": spec.volume_mounts,
        "code": spec.code,
    }
    unset = [v.name for v in spec.env or () if v.value_from and v.name not in os.environ]
    ignored = [f"spec.{name}" for name, value in fields.items() if value]
    return ignored + [f"the valueFrom of {name}" for name in unset]
