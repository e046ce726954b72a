"""Apply a job's turn in the queue, and the wait for an earlier job in its output folder."""

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import JobPods, Observed, Slot
from deepspeed_operator.controller.policies.generations import next_generation
from deepspeed_operator.controller.policies.partial_allocation import release


def give_way(status: Status, job_pods: JobPods, observed: Observed) -> Status:
    """Remove the launcher of a job that waits, and its workers if an earlier job needs them."""
    turn = observed.turn
    if not turn or turn.action == "check" or status.run.pods_started:
        return status
    if turn.release and job_pods.workers:
        return release(status, "another job needs the capacity")
    if turn.action != "start" and job_pods.launcher:
        return next_generation(status, keep_workers=True)
    return status


def allowed_pods(job: Job, wanted: list[Slot], job_pods: JobPods, observed: Observed) -> list[Slot]:
    """Return those of the wanted pods that the job may create now."""
    turn = observed.turn
    if observed.predecessor or (turn and not turn.creates_workers):
        return []
    if turn and turn.action == "reserve":  # more workers could use up the launcher's quota
        lacking = max(0, job.spec.fewest_workers - len(job_pods.workers))
        workers: list[Slot] = [slot for slot in wanted if slot is not None]
        return workers[:lacking]
    return wanted
