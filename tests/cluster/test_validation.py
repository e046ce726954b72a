"""What the API server and the operator reject, and their messages."""

import json

import pytest

from tests.cluster.clusters import CommandFailed
from tests.cluster.jobs import small_job
from tests.helpers import ROOT, eventually, python, script
from tests.mistakes import MISTAKES, with_mistake


def test_a_mistake_is_refused_with_its_path_before_any_pod_exists(space):
    left_to_the_operator = []
    for name, (change, path) in MISTAKES.items():
        try:
            space.apply(with_mistake(change, name))
            left_to_the_operator.append(name)
            message = space.wait(name, phase="Failed", reason="InvalidSpec")["message"]
        except CommandFailed as error:
            message = str(error).partition("\nfrom:")[0]
        assert any(path + end in message for end in (":", '"', "[")), (name, message)
    # All that the schema can express is refused by `kubectl apply` itself.
    assert left_to_the_operator == [
        "no-time",
        "own-mpirun",
        "sharded-lamb",
        "contradiction",
        "broken-config",
        "infinite",
        "repeated-key",
        "huge-config",
        "restart-policy",
        "container-name",
    ]
    assert not space.items("pods,services,secrets")


def test_a_mistake_in_an_opaque_part_is_named_too(space):
    mistakes = {
        "nodeSelecter": {"workerTemplate": {"spec": {"nodeSelecter": {}}}},
        "hostNetwrk": {"launcherTemplate": {"spec": {"hostNetwrk": True}}},
        "volumeMounts[5].name": {"volumeMounts": [{"name": "absent", "mountPath": "/x"}]},
        "is malformed": {"volumeMounts": [{"mountPath": "/x"}]},
    }
    space.apply(*(small_job(f"j{n}", ["true"], **spec) for n, spec in enumerate(mistakes.values())))
    for number, words in enumerate(mistakes):
        assert words in space.wait(f"j{number}", phase="Failed", reason="InvalidSpec")["message"]
    assert not space.items("events", "--field-selector", "involvedObject.kind=Pod")
    eventually(lambda: not space.items("pods,services,secrets"))


def test_the_examples_are_accepted_and_explained(space):
    space.kubectl("apply", "--dry-run=server", "-f", ROOT / "examples")
    explained = eventually(lambda: space.kubectl("explain", "dsjob.spec.train.checkpoint.keep"))
    assert "most recent checkpoints" in explained
    assert "Default: 2." in " ".join(explained.split())


def test_edits_that_cannot_apply_are_refused(space):
    def edit(**spec):
        space.kubectl("patch", "dsjob", "j", "--type=merge", "-p", json.dumps({"spec": spec}))

    template = {"spec": {"nodeSelector": {"kubernetes.io/os": "linux"}}}
    manifest = small_job(
        "j", script("ticker.py"), deepspeed={"a": {"b": 1}}, workerTemplate=template
    )
    space.apply(manifest)
    space.wait("j", phase="Running")
    for path, change in {
        "spec.command": {"command": python("pass")},
        "spec.gpusPerWorker": {"gpusPerWorker": 3},
        "spec.env": {"env": [{"name": "NEW"}]},
        "spec.storage": {"storage": None},
        "spec.deepspeed": {"deepspeed": {"a": {"b": 2}}},
        "spec.workerTemplate": {"workerTemplate": {"spec": {"nodeSelector": {"x": "y"}}}},
        "spec.runPolicy.gracePeriodSeconds": {"runPolicy": {"gracePeriodSeconds": 9}},
    }.items():
        with pytest.raises(CommandFailed, match=f"{path}: .*can't be changed"):
            edit(**change)
    edit(runPolicy={"activeDeadlineSeconds": 1000, "backoffLimit": 9})
    space.wait("j", observedGeneration=2, phase="Running")

    space.write("j/finish")
    space.wait("j", phase="Succeeded", restarts=0)
    space.apply(manifest)  # as a GitOps tool does, again and again
    with pytest.raises(CommandFailed, match=r"spec\.runPolicy\.suspend: .*the job has finished"):
        edit(runPolicy={"suspend": True})
    edit(runPolicy={"ttlSecondsAfterFinished": 0})
    eventually(lambda: not space.items("dsjob"))


def test_any_name_that_the_api_accepts_works(space):
    long = "7." + "long-name." * 24
    names = [long + "first", long + "second", "v1.2"]
    space.apply(*(small_job(name, ["touch", "$(DSJOB_OUTPUT_DIR)/x"], workers=1) for name in names))
    for name in names:
        assert space.wait(name, phase="Succeeded")["result"]["output"] == f"/storage/{name}"
    assert "Succeeded" in dict(eventually(lambda: space.events(names[0])))
    assert len(space.pods("v1.2")) == 2
