"""Faults of a spec that show only beside the cluster's own facts."""

from deepspeed_operator.api.spec import KUEUE_IS_RIGID
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Observed
from deepspeed_operator.controller.settings import JobSettings
from dsjob_runtime import failures

_MOST_PROBLEMS = 10


def invalidity(job: Job, seen: Observed, settings: JobSettings) -> str | None:
    problems = list(job.problems[:_MOST_PROBLEMS])
    spec, gpu = job.spec, settings.gpu_resource_name
    for kind in ("limits", "requests"):
        amount = (getattr(spec.resources, kind, None) or {}).get(gpu, spec.gpus_per_worker)
        if str(amount) != str(spec.gpus_per_worker) and not seen.pods:
            problems.append(f"spec.resources.{kind}.{gpu}: ask for GPUs with spec.gpusPerWorker")
    if spec.min_workers and job.scheduling.provider == "kueue" and not seen.pods:  # by a label
        problems.append(f"spec.minWorkers: {KUEUE_IS_RIGID.message}")
    if spec.workers > 1 and seen.claim_modes == ("ReadWriteOncePod",):
        problems.append(
            f"spec.storage.claimName: the claim is ReadWriteOncePod, so {spec.workers} workers "
            "can't share it. Use a ReadWriteMany claim."
        )
    if seen.refusal and seen.refusal.reason == failures.INVALID_SPEC:
        problems.append(seen.refusal.message)
    return "; ".join(problems) or None
