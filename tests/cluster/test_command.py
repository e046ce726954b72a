"""The subcommands and the client, for a user who has only the role `edit` in one namespace."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from tests.cluster import images
from tests.cluster.clusters import find_tool
from tests.cluster.jobs import small_job
from tests.cluster.users import User
from tests.commands import DSJOB, run_command
from tests.helpers import eventually, python
from tests.mistakes import CLUSTER_MISTAKES, with_mistake

TRAINING = """\
import os, time
from pathlib import Path
from dsjob_runtime import job

output, step = Path(os.environ["DSJOB_OUTPUT_DIR"]), 0
name = "rank {RANK} of {WORLD_SIZE} in attempt {DSJOB_ATTEMPT}".format_map(os.environ)
print("began", name)
job.set_total_steps(100_000)
while not ((output / "finish").exists() or job.should_stop()):
    time.sleep(0.05)
    job.report(step=(step := step + 1), loss=0.5, validation_loss=0.25, samples=10, flops=1e9)
print("ended", name)
"""


@pytest.fixture
def user(own_cluster, space, tmp_path):
    with User(space, tmp_path) as made:
        yield made


def test_a_script_goes_from_a_folder_to_the_cluster_in_one_line(user, space):
    files = {
        "train.py": "import os, sys\nfrom lib.words import WORD\nopen('lib/mine', 'w')\n"
        "print(WORD, sys.argv[1], sorted(os.listdir()))\n",
        "lib/words.py": "WORD = 'héllo'",
        ".gitignore": ".env\n",
        ".env": "SECRET=1",
    }
    for name, text in files.items():
        (path := user.folder / "code" / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
    words = ["--name", "j", "--image", images.tag("operator"), "--workers", 2, "--code", "code"]
    command = ["--", "python3", "train.py", "a b; $HOME"]
    assert "server dry run" in user("submit", "--dry-run", *words, *command).stdout
    assert not space.items("dsjob,secrets")

    printed = "héllo a b; $HOME ['.gitignore', 'lib', 'train.py']"
    assert f"[rank 0] {printed}" in user("submit", "--follow", *words, *command).stdout
    space.wait_for_containers("j")
    assert user("logs", "j", "--rank", 1).stdout == f"[rank 1] {printed}\n"
    assert "already exists" in user("submit", *words, *command, code=1).stderr
    user("delete", "j", "--dry-run")
    eventually(lambda: len(space.items("secrets")) == 1)  # the operator's own goes at the end
    assert "no job absent" in user("delete", "absent", "dsjob/j", code=1).stderr
    eventually(lambda: not space.items("dsjob,secrets,pods"))

    space.kubectl("create", "quota", "none", "--hard=secrets=0")
    eventually(lambda: space.items("quota")[0]["status"].get("used"))
    assert "exceeded quota" in user("submit", *words, *command, code=1).stderr
    assert not space.items("dsjob")


@pytest.mark.slow
def test_a_job_is_followed_through_its_life(user, space):
    user("submit", "-", job=small_job("j", python(TRAINING), workers=1))
    follower, followed = user.start("logs", "j", "--follow")
    space.wait("j", lambda status: status.get("progress", {}).get("tflops"))
    row = dict(zip(*map(str.split, user("top").stdout.splitlines()), strict=True))
    assert (row["NAME"], row["LOSS"], row["STEP"][-7:]) == ("j", "0.5", "/100000")
    assert float(row["TFLOPS"]) > 0
    assert "h" in row["LEFT"]  # 100,000 steps of 0.05 s
    assert user("why", "j").stdout.endswith("No bottleneck was found.\n")
    assert "Timed out" in user("wait", "j", "--timeout", "1s", code=1).stderr

    user("suspend", "j")
    user("wait", "j", "--for", "suspended")
    assert "`dsjob resume j`" in user("why", "j").stdout
    user("scale", "j", "--workers", 2, "--dry-run")  # so it goes on with one
    assert "spec.workers" in user("scale", "j", "--workers", 9999, code=1).stderr
    user("resume", "j")
    eventually(lambda: followed().count("began rank") == 2, what=followed)
    user("scale", "j", "--workers", 2)
    of_rank_1, followed_1 = user.start("logs", "j", "-f", "--rank", "1")
    eventually(lambda: "began rank" in followed_1(), what=followed_1)
    space.wait("j", lambda status: status.get("progress"), phase="Running")
    space.write("j/finish")
    assert user("wait", "j").stdout == "j succeeded, loss 0.5, validation loss 0.25\n"

    assert (follower.wait(180), of_rank_1.wait(180)) == (0, 0)
    assert [line for line in followed().splitlines() if line.startswith("[rank")] == [
        f"[rank 0] {word} rank 0 of {ranks} in attempt {attempt}"
        for attempt, ranks in enumerate((1, 1, 2), 1)
        for word in ("began", "ended")
    ]
    assert user("logs", "j", "-r", 1, "--tail", 1).stdout == followed_1().splitlines(True)[-1]
    assert "has no rank 2" in user("logs", "j", "-r", 2, code=2).stderr
    assert "the job has finished" in user("suspend", "j", code=1).stderr


@pytest.mark.slow
def test_a_sweep_is_a_loop_and_the_client_reads_its_results(user, space):
    code = (
        "import sys; from dsjob_runtime import job; job.report(step=1, validation_loss=sys.argv[1])"
    )
    job = small_job("j", python(code), workers=1)
    label = ["--set", "metadata.labels.sweep=lr"]
    user("submit", "-", "--name", "a", "--set", "args=['0.7']", *label, job=job)
    program = f"""
from deepspeed_operator.client import Client, JobFailed
client, labels = Client(), {{"metadata.labels.sweep": "lr"}}
client.submit({job!r}, name="b", changes={{"args": ["0.2"], **labels}})
client.submit({job!r}, name="c", changes={{"args": ["oops"], "runPolicy.backoffLimit": 0}})
print([client.wait(name, timeout=200).figures.validation_loss for name in "ab"])
try:
    client.wait("c")
except JobFailed as error:
    print(error.job.status.reason, client.status("c").phase)
"""
    printed = run_command([*user.shell, sys.executable, "-c", program]).stdout
    assert printed == "[0.7, 0.2]\nProgramError Failed\n"
    space.wait_for_containers("c")
    program = "from deepspeed_operator.client import Client; print(*Client().logs('c'))"
    assert "oops" in run_command([*user.shell, sys.executable, "-c", program]).stdout
    listed = user("list", "-l", "sweep=lr", "--sort-by", "validation-loss").stdout.splitlines()
    assert [line.split()[0:5:4] for line in listed] == [
        ["NAME", "VAL-LOSS"],
        ["b", "0.2"],
        ["a", "0.7"],
    ]

    output = user("why", "c").stdout
    assert all(words in output for words in ("ProgramError", "not 'oops'", "logs c --rank 0")), (
        output
    )
    plugin = [*user.shell, f"PATH={Path(DSJOB).parent}", find_tool("kubectl")]
    listed = yaml.safe_load(run_command([*plugin, "dsjob", "list", "-o", "yaml"]).stdout)
    assert [item["metadata"]["name"] for item in listed["items"]] == ["a", "b", "c"]
    asked = ["_DSJOB_COMPLETE=complete_bash", "COMP_WORDS=dsjob why ", "COMP_CWORD=2"]
    assert run_command([*user.shell, *asked, DSJOB]).stdout.split() == ["a", "b", "c"]
    assert "forbidden" in user("-n", "default", "list", code=1).stderr


def test_a_job_that_cannot_start_or_fails_says_why(user, space):
    follower, followed = user.start(
        *("submit", "-f", "--name", "big", "--gpus", "64", "--image", images.tag("operator")),
        *("--", "true"),
    )
    done = user("submit", "-", "--follow", job=small_job("j", ["absent"], workers=1), code=1)
    assert "j failed: CommandNotFound" in done.stderr
    eventually(lambda: "big is Pending: No node" in followed(), what=followed)
    first, *others = json.loads(user("why", "big", "-o", "json").stdout)
    assert "Insufficient nvidia.com/gpu" in first["what"]
    assert "ask for fewer" in first["advice"]
    assert [finding["reason"] for finding in others] == ["NoStorage"]
    user("delete", "big")
    assert not space.pods("big")
    assert follower.wait(180) == 1


def test_the_cluster_refuses_what_only_validate_finds(space):
    space.apply(*(with_mistake(change, name) for name, (change, _) in CLUSTER_MISTAKES.items()))
    for name in CLUSTER_MISTAKES:
        space.wait(name, phase="Failed", reason="InvalidSpec")


def test_yaml_is_read_as_kubectl_reads_it(user):
    (user.folder / "job.yaml").write_text(
        "apiVersion: dsjob.io/v1\nkind: DeepSpeedJob\nmetadata: {name: j}\nspec:\n  command: [x]\n"
        "  deepspeed:\n    base: &base {n: 1, on: 2, 3: 4}\n    merged: {<<: *base, more: ~}\n"
        "    values: [1e-3, 2E5, 1.e2, .5, y, N, off, 010, 0o17, 0x1f, 1_000, 1:30, 2026-01-01]\n"
    )
    theirs = user.space.kubectl(
        "create", "--dry-run=client", "-ojson", "-f", user.folder / "job.yaml"
    )
    ours = user("submit", "job.yaml", "--dry-run=client", "-o", "json").stdout
    assert json.loads(ours)["spec"] == json.loads(theirs)["spec"]
