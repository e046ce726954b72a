"""The files, command and settings that a spec gives to a job's launcher and agents."""

import json
import posixpath
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from deepspeed_operator.api import policy
from deepspeed_operator.api.spec import Spec
from dsjob_runtime.wire.plan import IDENTITY_FILE, Preflight
from dsjob_runtime.wire.sync import SYNCED_FOLDER

STORAGE_DIR = "/storage"  # in a worker pod
_SYNC_SECONDS = 30
_DEEPSPEED_FILE = "deepspeed.json"
_TRAIN_FILE = "train.json"


def job_files(spec: Spec) -> dict[str, str]:
    """Return the files that the launcher and the agents read, by name."""
    files = {IDENTITY_FILE: new_identity()}
    if spec.train:
        # Only the fields that the user set: the image's trainer may be older, with other defaults.
        files[_TRAIN_FILE] = json.dumps(spec.train.as_given())
    if config := spec.deepspeed_config():
        files[_DEEPSPEED_FILE] = config
    return files


def output_dir(spec: Spec, job_name: str, storage: str) -> str:
    """Return the run directory, which is a path or a URL."""
    return spec.output_url or posixpath.join(storage, spec.output or job_name)


def rank_command(spec: Spec, python: str, folder: str) -> list[str]:
    """Return the command that each rank runs. `folder` holds the job's files."""
    if spec.command:
        return [*spec.command, *(spec.args or ())]
    return [python, "-m", "deepspeed_trainer", f"{folder}/{_TRAIN_FILE}"]


def plan_fields(spec: Spec) -> dict[str, Any]:
    """Return the fields that the launcher's and the agents' plans share."""
    return {
        "grace_seconds": spec.run_policy.grace_period_seconds,
        "ranks_per_worker": spec.ranks_on_a_worker,
        "per_worker": spec.launch == "perWorker",
        "auto_resume": spec.auto_resume,
        "sync_seconds": (spec.output_sync_seconds or _SYNC_SECONDS) if spec.syncs_output else 0,
    }


def launcher_plan_fields(spec: Spec, local: bool = False) -> dict[str, Any]:
    given = spec.run_policy.preflight or policy.Preflight()
    by_default = spec.gpus_per_worker > 0 and not local
    preflight = Preflight(
        built_in=by_default if given.enabled is None else given.enabled,
        command=given.command or [],
        timeout_seconds=given.timeout_seconds,
    )
    has_check = given.enabled is not False and (preflight.built_in or preflight.command)
    return {
        **vars(spec.run_policy.limits()),
        "preflight": preflight if has_check else None,
        "replace_slow_workers": given.replace_slow_workers,
    }


def agent_plan_fields(spec: Spec, local: bool = False) -> dict[str, Any]:
    # On the pod's own disk, logs would not outlast it, and could get it evicted.
    mounts = [str(mount.get("mountPath")) for mount in spec.volume_mounts or ()]
    mounts += [STORAGE_DIR] if spec.storage else []
    on_volume = any(map(PurePosixPath(STORAGE_DIR, spec.output or "").is_relative_to, mounts))
    is_durable = local or on_volume or spec.output_url
    return {
        "max_log_bytes": spec.run_policy.max_log_megabytes * 10**6 if is_durable else 0,
        "keep_failed_seconds": 0 if local else spec.run_policy.keep_failed_workers_seconds,
        "is_script": not spec.train,
        "warm_spare": spec.run_policy.warm_spares,
        "gpus": spec.gpus_per_worker,
        "hook": spec.metrics.hook and not spec.train,  # the trainer reports its metrics directly
        "peak_tflops": spec.metrics.peak_tflops,
    }


def file_variables(
    spec: Spec, folder: str, storage: str, output: str, scratch: str
) -> dict[str, str]:
    """Return the DSJOB_* path variables of a worker whose agent has the directory `scratch`.

    They are set before the user's variables, so that those and the command can use $(NAME).
    """
    variables = {"DSJOB_STORAGE_DIR": storage, "DSJOB_OUTPUT_DIR": output}
    if spec.output_url:
        variables["DSJOB_OUTPUT_URL"] = output
    if spec.syncs_output:
        variables["DSJOB_OUTPUT_DIR"] = f"{scratch}/{SYNCED_FOLDER}"
    if spec.deepspeed is not None or spec.deepspeed_text is not None:
        variables["DSJOB_DEEPSPEED_CONFIG"] = f"{folder}/{_DEEPSPEED_FILE}"
    return variables


def new_identity() -> str:
    """Return a private key and self-signed certificate as PEM.

    They are deleted with the job, so they need no expiry.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dsjob")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))  # a node's clock may be behind
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return (private_key + certificate.public_bytes(pem)).decode()
