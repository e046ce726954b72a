"""What the kubelet would do for a worker: its variables, its GPUs and its command."""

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
    pass


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As Kubernetes does: $(NAME) if it is defined, and $$ for a dollar sign."""
    return _REFERENCE.sub(lambda m: "$" if m[1] == "$" else variables.get(m[2], m[0]), text)


def job_variables(spec: Spec, first: Mapping[str, str]) -> dict[str, str]:
    """`valueFrom` has no meaning here, so such a variable is taken from the caller's."""
    variables = dict(first)
    for variable in spec.env or ():
        if variable.value_from is None:
            variables[variable.name] = expand(variable.value or "", variables)
        elif variable.name in os.environ:
            variables[variable.name] = os.environ[variable.name]
    return variables


def machine_variables() -> dict[str, str]:
    # dsjob's own python and mpiexec come first, even if its environment is not activated.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    return {**_LOOPBACK, **os.environ, "PATH": path}


def share_gpus(spec: Spec, gpus: list[str]) -> list[str]:
    """Each worker's CUDA_VISIBLE_DEVICES."""
    each = spec.gpus_per_worker
    if len(gpus) < spec.workers * each:
        raise CannotRunHere(
            f"spec.gpusPerWorker: the job needs {spec.workers * each} GPU(s), and this machine "
            f"has {len(gpus)}. Lower it or spec.workers; 0 trains on the CPU."
        )
    return [",".join(gpus[worker * each : (worker + 1) * each]) for worker in range(spec.workers)]


def visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in chosen.split(",") if gpu not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.split() if answer.returncode == 0 else []


def cluster_only_fields(spec: Spec) -> list[str]:
    """What the job sets that would change what its ranks see, and has no effect here."""
    fields: dict[str, object] = {
        "image": spec.image,
        "envFrom": spec.env_from,
        "volumeMounts": spec.volume_mounts,
    }
    fields["code"] = spec.code
    unset = [v.name for v in spec.env or () if v.value_from and v.name not in os.environ]
    return [f"spec.{name}" for name, value in fields.items() if value] + [
        f"the valueFrom of {name}" for name in unset
    ]
