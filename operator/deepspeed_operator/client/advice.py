"""The cause of each reason and what to do about it, for `dsjob why` and the troubleshooting page.

The reasons that the retry policy handles are defined in `dsjob_runtime.failures`. This module adds
those that only the operator or the client reports.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from dsjob_runtime import failures


@dataclass(frozen=True)
class Explanation:
    """Like `failures.Reason`, for a reason that has no retry action."""

    name: str
    cause: str
    advice: str


WAITING = (
    Explanation(
        "NoOperator",
        cause="No operator has written the job's status yet.",
        advice="If this persists, check that dsjob's operator is running, and that the chart's "
        "`namespaces` is empty or includes this namespace.",
    ),
    Explanation(
        "Queued",
        cause="The job waits for [its turn](../tasks/scheduling.md), a gang scheduler or a "
        "scheduling gate.",
        advice="If the message names a lack of free capacity or quota, wait, ask for less, or set "
        "`scheduling.priorityClassName`. If it names a resource that Kueue's ClusterQueue does not "
        "have, such as the launcher's CPU or memory, the queue's administrator must add it.",
    ),
    Explanation(
        "Inadmissible",
        cause="Kueue can't admit the job: its LocalQueue or ClusterQueue is missing or inactive.",
        advice="Waiting will not help. Correct the job's `kueue.x-k8s.io/queue-name` label, or "
        "have the queue in the message created or activated.",
    ),
    Explanation(
        "Deactivated",
        cause="The job's Kueue Workload was deactivated.",
        advice="Run `dsjob resume JOB` to queue it again.",
    ),
    Explanation(
        "WaitingForPredecessor",
        cause="The ranks of a deleted or stopped job are still saving to the same output folder.",
        advice="Wait, for at most that job's `runPolicy.gracePeriodSeconds`.",
    ),
    Explanation(
        "ReplacingWorker",
        cause="A worker is moving away from a [faulty node](../concepts/hardware-faults.md).",
        advice="Wait. If no other node can take it, have the node repaired, and give the job's "
        "annotation `dsjob.io/clear-avoided-nodes` a new value.",
    ),
    Explanation(
        "Unschedulable",
        cause="The nodes can't hold all the workers, or the volume claim is missing.",
        advice="The job starts once there is capacity. If there never will be, ask for fewer "
        "workers, GPUs or `resources`, or set `minWorkers`. For a taint, add a toleration to "
        "`workerTemplate`; for a claim that is not found, create it. If an autoscaler would add "
        "the nodes, set the chart's `jobs.queue.autoscaling`.",
    ),
    Explanation(
        "QuotaExceeded",
        cause="The pods would exceed the namespace's ResourceQuota.",
        advice="Stop other workloads in the namespace, request less, or have the quota raised. "
        "`kubectl describe quota` shows what is left.",
    ),
    Explanation(
        "CreateRefused",
        cause="Pod Security, a LimitRange or an admission webhook rejected a pod, or its "
        "PriorityClass, service account or preset is missing.",
        advice="Set what the policy requires in `resources`, `workerTemplate` and "
        "`launcherTemplate`, or create what is missing.",
    ),
    Explanation(
        "ImageUnavailable",
        cause="An image can't be pulled.",
        advice="Check the image's name and tag. A private image needs "
        "`workerTemplate.spec.imagePullSecrets`, and the pods also pull the operator's image.",
    ),
    Explanation(
        "CreateContainerConfigError",
        cause="A container refers to a missing Secret, ConfigMap or key.",
        advice="Create the Secret or ConfigMap in the message, or add the key.",
    ),
    Explanation(
        "FailedMount",
        cause="A volume can't be mounted, often for a missing Secret or ConfigMap.",
        advice="Create the Secret or ConfigMap in the message, or fix the volume's server.",
    ),
    Explanation(
        "FailedAttachVolume",
        cause="A volume is attached to another node.",
        advice="The volume is on another node. Use a ReadWriteMany claim, or keep all workers on "
        "one node.",
    ),
    Explanation(
        "SchedulerMissing",
        cause="The scheduler in `scheduling.provider` is not installed.",
        advice="Install that scheduler, or remove `scheduling.provider`.",
    ),
    Explanation(
        "Yielded",
        cause="The job could not start, so it [released its pods](../tasks/scheduling.md).",
        advice="Nothing: the job retries automatically. With `minWorkers` it could start with "
        "fewer workers.",
    ),
    Explanation(
        "Creating",
        cause="The pods are being created or started.",
        advice="Wait. The first pull of a large image takes minutes.",
    ),
    Explanation(
        "Connecting",
        cause="The pods are running, and the workers are connecting to the launcher.",
        advice="If this persists, check that the workers can resolve DNS names, and that no "
        "NetworkPolicy blocks them from the launcher's port 29410 or the operator from 29411.",
    ),
    Explanation(
        "Suspended",
        cause="`runPolicy.suspend` is true.",
        advice="Run `dsjob resume JOB` to continue.",
    ),
)

DEADLINES = (
    Explanation(
        "DeadlineExceeded",
        cause="The job ran for longer than `runPolicy.activeDeadlineSeconds`.",
        advice="Submit the job again with a larger `runPolicy.activeDeadlineSeconds`. Under the "
        "same name, `train` resumes from its last checkpoint.",
    ),
    Explanation(
        "StartDeadlineExceeded",
        cause="A start or restart took longer than `runPolicy.startDeadlineSeconds`.",
        advice="Fix what the job was waiting for, or raise `runPolicy.startDeadlineSeconds`, and "
        "submit it again.",
    ),
)

SLOW = (
    Explanation(
        "SlowRank",
        cause="One rank is consistently slower than its peers.",
        advice="Check that rank's node for a hot or faulty GPU, a busy CPU or slow storage. Cordon "
        "the node and delete the pod, and the job resumes elsewhere.",
    ),
    Explanation(
        "SlowData",
        cause="Much of the time is spent waiting for data.",
        advice="Give the workers more CPU and more data loader workers (`train.loader.workers`), "
        "or put the data on faster storage.",
    ),
    Explanation(
        "SavesOften",
        cause="Much of the time is spent saving checkpoints.",
        advice="Save less often (`train.checkpoint.every`), or to faster storage.",
    ),
    Explanation(
        "ValidatesOften",
        cause="Much of the time is spent on validation.",
        advice="Validate less often, or on fewer samples (`train.validation.limit`).",
    ),
    Explanation(
        "SlowOptimizer",
        cause="Much of the time is spent in the optimizer.",
        advice="Use a larger global batch, or less offload.",
    ),
    Explanation(
        "LowMfu",
        cause="Model FLOPs utilization (MFU) is low.",
        advice="Use a larger micro-batch and a lower ZeRO stage, if they fit. On several nodes, "
        "check with `NCCL_DEBUG=INFO` that NCCL uses RDMA and not sockets.",
    ),
    Explanation(
        "LowGoodput",
        cause="Much of the time went to restarts and lost steps.",
        advice="Save more often, so that a failure loses less work, and fix the cause of the "
        "restarts.",
    ),
    Explanation(
        "FewerWorkers",
        cause="The job is running with fewer workers than `workers`.",
        advice="Nothing: the job scales back up when there is capacity.",
    ),
    Explanation(
        "NoProgress",
        cause="The job has reported no step.",
        advice="If the job is past its start-up, the hook has seen no backward pass followed by "
        "an update of a PyTorch optimizer. The script can call `dsjob_runtime.job.report`.",
    ),
    Explanation(
        "NotMeasured",
        cause="The hook can't measure one of a script's figures, and the message says why.",
        advice="Training is not affected. For the figure, call `dsjob_runtime.job.report`.",
    ),
)

ADVICE = {
    **{reason.name: reason.advice for reason in failures.REGISTRY.values()},
    **{reason.name: reason.advice for reason in (*WAITING, *DEADLINES, *SLOW)},
}

_PAGE = """\
# Troubleshooting

<!-- Generated from dsjob_runtime.failures and deepspeed_operator.client.advice. Do not edit. -->

`dsjob why JOB` finds the reason, shows the evidence and gives the advice below. Without the CLI,
read `status.reason` and `status.lastFailure`.

## The job is waiting

A waiting job starts automatically once the cause is gone. If its pods are blocked, `status.message`
quotes the API server, the scheduler or the kubelet.

{waiting}

## The job failed

The default action applies when none of the job's [failure rules](../concepts/life-cycle.md)
matches. `Retry` counts against `runPolicy.backoffLimit`, `RetryUncounted` does not, and `Fail` ends
the job. [Recovery](../concepts/recovery.md) describes how a retry resumes training.

{failed}

A missed deadline always ends the job, whatever its failure rules.

{deadlines}

## The job is slow

{slow}
"""


def markdown() -> str:
    """Return the troubleshooting page."""
    failure_rows = [
        (f"`{reason.name}`", reason.cause, reason.action, reason.advice)
        for reason in failures.REGISTRY.values()
    ]
    return _PAGE.format(
        waiting=_explanation_table(WAITING),
        failed=_table(("Reason", "Cause", "Default action", "What to do"), failure_rows),
        deadlines=_explanation_table(DEADLINES),
        slow=_explanation_table(SLOW),
    )


def _explanation_table(reasons: Iterable[Explanation]) -> str:
    rows = [(f"`{reason.name}`", reason.cause, reason.advice) for reason in reasons]
    return _table(("Reason", "Cause", "What to do"), rows)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    rule = ("---",) * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
