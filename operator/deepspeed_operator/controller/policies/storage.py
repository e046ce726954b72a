"""Warnings about a job's storage."""

from deepspeed_operator.api.spec import Spec
from deepspeed_operator.controller.pod import Cause


def storage_warning(spec: Spec, claim_modes: tuple[str, ...] | None) -> Cause | None:
    """Return a warning if the job has nowhere to save, or its claim can't span nodes."""
    if not (spec.storage or spec.output_url):
        return Cause(
            "NoStorage",
            "The job has no spec.storage, so each worker's /storage is separate, and is lost "
            "with the pod. Give it a claim, or a URL as spec.output.",
        )
    if advice := claim_advice(spec, claim_modes):
        return Cause("ClaimOnOneNode", advice)
    return None


def claim_advice(spec: Spec, claim_modes: tuple[str, ...] | None) -> str:
    if not spec.storage or spec.workers == 1 or not claim_modes or "ReadWriteMany" in claim_modes:
        return ""
    return (
        f"The claim {spec.storage.claim_name} is {', '.join(claim_modes)}, so it can't span nodes. "
        "Use a ReadWriteMany claim, or keep all workers on one node."
    )
