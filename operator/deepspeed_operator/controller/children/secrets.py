"""Locate the values of a job's Secrets, so that a worker's agent can redact them from logs."""

from typing import NamedTuple

from deepspeed_operator.api.pod import MAIN_CONTAINER, Opaque

_FOLDER = "/dsjob/masked"


class SecretSources(NamedTuple):
    """The variables and mounted folders that hold secret values."""

    variables: list[str]
    folders: list[str]
    patch: Opaque  # mounts the Secrets of envFrom in the pod


def find_secret_sources(pod_spec: Opaque, main: Opaque) -> SecretSources:
    variables = [v["name"] for v in main.get("env", ()) if "secretKeyRef" in v.get("valueFrom", {})]
    secret_volumes = {
        volume["name"]
        for volume in pod_spec["volumes"]
        if "secret" in volume
        or any("secret" in source for source in volume.get("projected", {}).get("sources", ()))
    } - {"dsjob-job"}
    folders = [m["mountPath"] for m in main["volumeMounts"] if m["name"] in secret_volumes]

    # Only the Secret knows which variables envFrom sets, and the operator may not read Secrets.
    env_from_secrets = [
        source["secretRef"]["name"] for source in main.get("envFrom", ()) if "secretRef" in source
    ]
    volumes, mounts = [], []
    for index, name in enumerate(env_from_secrets):
        volume = f"dsjob-masked-{index}"
        volumes.append({"name": volume, "secret": {"secretName": name, "optional": True}})
        mounts.append({"name": volume, "mountPath": f"{_FOLDER}/{index}", "readOnly": True})
        folders.append(f"{_FOLDER}/{index}")
    patch = {"volumes": volumes, "containers": [{"name": MAIN_CONTAINER, "volumeMounts": mounts}]}
    return SecretSources(variables, folders, {"spec": patch})
