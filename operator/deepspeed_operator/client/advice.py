"""What to do about each reason. `dsjob why` says it, and `make generate` makes a page of it."""

WAITING = {
    "NoOperator": "If that lasts, see that dsjob's operator runs, and that the chart's "
    "`namespaces` is empty or has this one.",
    "Queued": "Wait for its turn. The queue's quota and `scheduling.priorityClassName` decide when "
    "that is. With no `scheduling.provider`, whoever set the pods' gates must lift them.",
    "Unschedulable": "It starts once there is room. If there never will be, ask for fewer workers, "
    "GPUs or `resources`, or set `minWorkers`. For a taint, add a toleration to `workerTemplate`; "
    "for a claim that is not found, create it.",
    "QuotaExceeded": "End other work in the namespace, ask for less, or have the quota raised. "
    "`kubectl describe quota` shows what is left.",
    "CreateRefused": "Give the pods what the policy asks for, in `workerTemplate` and "
    "`launcherTemplate`, or create the PriorityClass or service account that is missing.",
    "ImageUnavailable": "Check the image's name and tag. A private one needs "
    "`workerTemplate.spec.imagePullSecrets`, and the pods also pull the operator's image.",
    "CreateContainerConfigError": "Create the Secret or ConfigMap that is named, or add its key.",
    "FailedMount": "Create the Secret or ConfigMap that is named, or mend the volume's server.",
    "FailedAttachVolume": "The volume is on another node. Use a ReadWriteMany claim, or keep all "
    "workers on one node.",
    "SchedulerMissing": "Install that scheduler, or leave out `scheduling.provider`.",
    "Yielded": "Nothing: it tries again by itself. With `minWorkers` it could start on part.",
    "Creating": "Wait. The first pull of a large image takes minutes.",
    "Connecting": "If that lasts, see that the workers can resolve names, and that no "
    "NetworkPolicy keeps them from the launcher's port 29410 or the operator from 29411.",
    "Suspended": "`dsjob resume JOB` lets it go on.",
}

FAILING = {
    "ProgramError": "Mend the error in the last lines. `dsjob logs JOB --rank N` has the rest, and "
    "`dsjob run` may show it on your own machine.",
    "LaunchError": "Read the lines of mpiexec in `dsjob logs JOB`. The image's MPI must be MPICH "
    "or Open MPI; with no mpiexec on its PATH, the ranks are started directly.",
    "HostOutOfMemory": "Raise `resources.limits.memory`, or use fewer ranks, loaders or less "
    "offload on each worker.",
    "GpuOutOfMemory": "Use a smaller micro-batch, activation checkpointing or a higher ZeRO stage. "
    "For `train`, `dsjob estimate` finds a setting that fits.",
    "SharedMemoryFull": "Raise `resources.limits.memory`, half of which `/dev/shm` may take, or "
    "use fewer loader processes.",
    "Hang": "`dsjob logs JOB --rank N` has that rank's stack. If all wait in NCCL, set "
    "`NCCL_DEBUG=INFO` and check the network. If it was only slow, raise "
    "`runPolicy.hangTimeoutSeconds`.",
    "DownloadFailed": "See that the pods can reach the hub or the URL, or put the files on the "
    "claim and name their folder.",
    "PodFailed": "Read the pod's Events. If it filled its disk, write under `/storage`, or raise "
    "`ephemeral-storage` in `resources`.",
    "Evicted": "Nothing, unless it is frequent. Then raise `scheduling.priorityClassName`, and see "
    "that `runPolicy.gracePeriodSeconds` is enough to save.",
    "NodeLost": "Nothing, unless it is the same node each time. Then have it cordoned.",
    "AccessDenied": "Give `HF_TOKEN` in `env`, from a Secret, and accept the model's terms.",
    "CommandNotFound": "Check `command` and `workingDir` against the image, or ship the script "
    "with `dsjob submit --code`.",
    "Diverged": "Lower the learning rate, lengthen the warm-up, or use bf16 in place of fp16.",
    "InvalidData": "Mend the file or the path that is named. A relative one starts at `/storage`.",
    "InvalidSpec": "Mend the field that is named, check the file with `dsjob validate`, then "
    "delete the job and submit it again.",
    "LossScaleCollapsed": "Use bf16 where the GPU has it, or lower the learning rate.",
    "NestedLaunch": "Set `launch: perWorker`, or give the script itself as the command.",
    "OutputConflict": "Give the job another name or `output`. To go on from the other run's "
    "weights with new settings, name its folder in `train.initFrom`.",
    "StorageFull": "Free some room, or lower `train.checkpoint.keep`. Then delete the job and "
    "submit it again: it goes on from its last checkpoint.",
    "StorageNotShared": "Use a ReadWriteMany claim that every node mounts, or one worker.",
    "StorageNotWritable": "Make the folder writable for the pods' user, by default 1000, or set "
    "its owner as `runAsUser` in `workerTemplate.spec.securityContext`.",
    "UnusableImage": "Use an image with Python 3.10 or later as `python3`, and for `train`, "
    "dsjob's trainer image or one built on it.",
    "ValidationLossTooHigh": "Try other settings, or relax `train.earlyStop.validationLimit`.",
    "DeadlineExceeded": "Submit it again with a later `runPolicy.activeDeadlineSeconds`. Under the "
    "same name, `train` goes on from its last checkpoint.",
    "StartDeadlineExceeded": "Remove what it was waiting for, or raise "
    "`runPolicy.startDeadlineSeconds`, and submit it again.",
}

SLOW = {
    "SlowRank": "Look at that rank's node for a hot or faulty GPU, a busy CPU or slow storage. "
    "Cordon it and delete the pod, and the job goes on elsewhere.",
    "SlowData": "Give the workers more CPU and more loaders (`train.loader.workers`), or put "
    "the data on faster storage.",
    "SavesOften": "Save less often (`train.checkpoint.every`), or to faster storage.",
    "ValidatesOften": "Validate less often, or on fewer samples (`train.validation.limit`).",
    "SlowOptimizer": "Use a larger global batch, or less offload.",
    "LowMfu": "Use a larger micro-batch and a lower ZeRO stage, if they fit. On several nodes, see "
    "with `NCCL_DEBUG=INFO` that NCCL uses RDMA and not sockets.",
    "LowGoodput": "Save more often, so that a fault undoes less, and remove the restarts' cause.",
    "FewerWorkers": "Nothing: it grows back when there is room.",
    "NoProgress": "If it is past its start, it has no DeepSpeed engine for the hook to watch. It "
    "can call `dsjob_runtime.job.report`.",
}

ADVICE = WAITING | FAILING | SLOW

_HEADER = """\
# Troubleshooting

<!-- Generated from deepspeed_operator.client.advice by `make generate`. Do not edit. -->

`dsjob why JOB` finds the reason, shows the evidence and gives this advice. Without it, see
`status.reason` and `status.lastFailure`. [Life cycle](life-cycle.md) says what each reason means.
"""


def markdown() -> str:
    lines = []
    for title, reasons in (("waits", WAITING), ("failed", FAILING), ("is slow", SLOW)):
        lines += ["", f"## The job {title}", "", "| Reason | What to do |", "|---|---|"]
        lines += [f"| `{reason}` | {advice} |" for reason, advice in reasons.items()]
    return _HEADER + "\n".join(lines) + "\n"
