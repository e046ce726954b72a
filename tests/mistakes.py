"""Invalid jobs, each with the field path that its error must name, locally and on a cluster."""

from deepspeed_operator.controller.children.strategic_merge import merge
from tests.helpers import example

COMMAND = {"train": None, "command": ["true"]}


def train(**change):
    return {"train": change}


MISTAKES = {
    "misspelt": ({"wrokers": 2}, "spec.wrokers"),
    "misspelt-deep": (train(optimizer={"learningRate": 1}), "spec.train.optimizer.learningRate"),
    "too-few-workers": ({"minWorkers": 3}, "spec.minWorkers"),
    "elastic-in-kueue": ({"minWorkers": 1, "scheduling": {"provider": "kueue"}}, "spec.minWorkers"),
    "indivisible-tensor-parallel": (train(parallel={"tensor": 4}), "spec.train.parallel.tensor"),
    "no-workers": ({"workers": 0}, "spec.workers"),
    "too-many-workers": ({"workers": 2049}, "spec.workers"),
    "text-for-a-number": ({"workers": "2"}, "spec.workers"),
    "no-learning": (train(optimizer={"lr": 0}), "spec.train.optimizer.lr"),
    "stage-4": (train(parallel={"zero": 4}), "spec.train.parallel.zero"),
    "precision": (train(precision="int8"), "spec.train.precision"),
    "heads": (train(gpt={"model": {"heads": 3}}), "spec.train.gpt.model.hidden"),
    "micro-batch": (train(microBatchSize=17), "spec.train.microBatchSize"),
    "no-stop": (train(stop={"steps": None}), "spec.train.stop"),
    "no-epochs": (train(stop={"epochs": 0}), "spec.train.stop.epochs"),
    "forecast-tokens": (
        train(gpt=None, forecast={"data": {"path": "a", "target": "b"}}, stop={"tokens": 10**13}),
        "spec.train.stop.tokens",
    ),
    "time-without-unit": (train(stop={"time": "90"}), "spec.train.stop.time"),
    "no-time": (train(stop={"time": "0m"}), "spec.train.stop.time"),
    "two-programs": ({"command": ["true"]}, "spec"),
    "no-program": ({"train": None}, "spec"),
    "args-alone": ({"args": ["x"]}, "spec.args"),
    "auto-resume-of-train": ({"autoResume": True}, "spec.autoResume"),
    "launch-alone": ({"launch": "perWorker"}, "spec.launch"),
    "own-mpirun": (COMMAND | {"command": ["mpirun", "-n", "2", "x"]}, "spec.command"),
    "no-peak": ({"metrics": {"peakTflops": 0}}, "spec.metrics.peakTflops"),
    "shared-gpu": ({"gpusPerWorker": 1, "ranksPerWorker": 2}, "spec.ranksPerWorker"),
    "two-models": (train(gpt={"model": {"preset": "1b"}}), "spec.train.gpt.model"),
    "two-sources": (train(gpt={"data": {"paths": ["a"]}}), "spec.train.gpt.data"),
    "two-workloads": (train(custom={"class": "a:B"}), "spec.train"),
    "empty-warm-up": (train(schedule={"warmup": {}}), "spec.train.schedule.warmup"),
    "sharded-lamb": (train(optimizer={"name": "lamb"}), "spec.train.parallel.zero"),
    "contradiction": ({"deepspeed": {"zero_optimization": {"stage": 3}}}, "spec.deepspeed"),
    "two-configs": (COMMAND | {"deepspeed": {"a": 1}, "deepspeedText": "{}"}, "spec"),
    "broken-config": (COMMAND | {"deepspeedText": '{"a": [1'}, "spec.deepspeedText"),
    "infinite": (COMMAND | {"deepspeedText": '{"a": 1e999}'}, "spec.deepspeedText"),
    "repeated-key": (COMMAND | {"deepspeedText": '{"a": 1, "a": 2}'}, "spec.deepspeedText"),
    "huge-config": (COMMAND | {"deepspeed": {"a": "x" * 70_000}}, "spec.deepspeed"),
    "huge-config-text": (COMMAND | {"deepspeedText": " " * 70_000}, "spec.deepspeedText"),
    "variable": ({"env": [{"name": "A", "valu": "1"}]}, "spec.env[0].valu"),
    "queue-alone": ({"scheduling": {"queue": "q"}}, "spec.scheduling.queue"),
    "rule-for-nothing": (
        {"runPolicy": {"failureRules": [{"action": "Fail"}]}},
        "spec.runPolicy.failureRules[0]",
    ),
    "unknown-reason": (
        {"runPolicy": {"failureRules": [{"action": "Fail", "reasons": ["Gremlins"]}]}},
        "spec.runPolicy.failureRules[0].reasons",
    ),
    "restart-policy": (
        {"workerTemplate": {"spec": {"restartPolicy": "OnFailure"}}},
        "spec.workerTemplate.spec.restartPolicy",
    ),
    "container-name": (
        {"workerTemplate": {"spec": {"containers": [{"name": "worker", "tty": True}]}}},
        "spec.workerTemplate.spec.containers[0]",
    ),
}

# Those that `dsjob run` ignores.
CLUSTER_MISTAKES = {
    "pod-field": (
        {"workerTemplate": {"spec": {"nodeSelecter": {}}}},
        "spec.workerTemplate.spec.nodeSelecter",
    ),
    "pod-type": (
        {"launcherTemplate": {"spec": {"hostNetwork": "yes"}}},
        "spec.launcherTemplate.spec.hostNetwork",
    ),
    "nameless-mount": ({"volumeMounts": [{"mountPath": "/x"}]}, "spec.volumeMounts[0].name"),
    "quantity": ({"resources": {"limits": {"memory": "4GB"}}}, "spec.resources.limits.memory"),
    "own-gpus": (
        {"resources": {"limits": {"nvidia.com/gpu": 1}}},
        "spec.resources.limits.nvidia.com/gpu",
    ),
}


def with_mistake(change, name="job"):
    return merge(example("tiny-gpt.yaml"), {"metadata": {"name": name}, "spec": change})
