"""An unchanged TRL script with `spec.autoResume`, evicted and killed on a real cluster."""

import importlib.metadata
import json
import re
import shutil

import pytest
import trl as trl_package

from tests.cluster.jobs import ONE_A_NODE
from tests.cluster.prometheus import Prometheus
from tests.helpers import ONE_THREAD, eventually
from tests.user_scripts import (
    FRAMEWORKS,
    ZERO_2,
    interrupted_job,
    json_lines,
    save_base_model,
    script_job,
    trl,
)

pytestmark = [pytest.mark.slow, pytest.mark.images("trainer", "prometheus")]
STEPS = 24
SCRIPT = trl("sft", max_steps=STEPS, save_strategy="steps", save_steps=5, deepspeed=ZERO_2)


@pytest.mark.timeout(1800)
def test_a_trl_job_loses_no_step_to_an_eviction_and_ends_with_its_unbroken_losses(space, tmp_path):
    # The image has everything that TRL needs, so only TRL itself goes on the volume.
    files = tmp_path / "files"
    shutil.copytree(FRAMEWORKS, files)
    shutil.copytree(trl_package.__path__[0], files / "trl", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copytree(importlib.metadata.distribution("trl")._path, files / "trl-1.dist-info")
    save_base_model(files / "base")
    space.copy(files)
    spec = {
        "folder": "/storage",
        "storage": {"claimName": "runs"},
        "workerTemplate": ONE_A_NODE,
        "env": ONE_THREAD,
    }
    prometheus = Prometheus(space)

    def paused(step):
        def find():
            for name in space.pod_names("broken", "worker"):
                log = space.kubectl("logs", "--ignore-errors", name)
                if found := re.search(rf"paused in step {step} as process (\d+)", log):
                    return name, found[1]
            return None

        space.wait("broken", lambda status: status.get("progress", {}).get("step") == step - 1, 400)
        return eventually(find)

    space.apply(interrupted_job("broken", "/storage/base", SCRIPT, {1: 8, 2: 18}, **spec))
    pod, _ = paused(8)
    for query in ("dsjob_tflops", 'dsjob_custom{name="mean_token_accuracy"}'):
        eventually(lambda query=query: prometheus.now(query))
    seventh = eventually(lambda: space.status("broken")["progress"].get("loss"))
    space.evict(pod)
    pod, pid = paused(18)
    space.kubectl("exec", pod, "--", "sh", "-c", f"kill -9 {pid}")
    status = space.wait("broken", phase="Succeeded", restarts=2, seconds=400)
    space.apply(script_job("unbroken", "/storage/base", SCRIPT, **spec))
    space.wait("unbroken", phase="Succeeded", restarts=0, seconds=400)

    expected = json.loads(space.read("unbroken/losses-0.json"))
    assert json.loads(space.read("broken/losses-0.json")) == expected
    assert status["result"]["loss"] == pytest.approx(expected[-1], rel=1e-3)
    assert seventh in (pytest.approx(loss, rel=1e-3) for loss in expected[5:7])
    taken = json_lines(space.read("broken/dsjob-metrics.jsonl"))
    steps = {n: [line["step"] for line in taken if line["attempt"] == n] for n in (1, 2, 3)}
    assert steps == {1: [*range(1, 9)], 2: [*range(9, 18)], 3: [*range(16, STEPS + 1)]}
    lines = json_lines(eventually(lambda: space.read("broken/metrics.jsonl")))
    assert [line["loss"] for line in lines] == pytest.approx(expected, rel=1e-5)
    assert "StartedOver" not in dict(space.events("broken"))
