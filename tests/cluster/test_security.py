"""What a job's pods may do, and what becomes of the user's text and secrets."""

import json

import pytest

from tests.cluster import images
from tests.cluster.clusters import CommandFailed
from tests.cluster.deployment import SYSTEM, Space, manifest
from tests.cluster.jobs import small_job
from tests.helpers import eventually, python

SHOW = """
import getpass, json, os, sys, tempfile
for folder in (os.path.expanduser("~"), tempfile.gettempdir(), "/dev/shm"):
    tempfile.TemporaryFile(dir=folder).close()
print(json.dumps({
    "argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd(), "uid": os.getuid(),
    "user": getpass.getuser(), "token": os.path.exists("/var/run/secrets/kubernetes.io"),
    "capabilities": int(open("/proc/self/status").read().split("CapEff:")[1].split()[0], 16),
}))
"""


def shown(log):
    return json.loads(log[log.index("{") :])


@pytest.mark.slow
@pytest.mark.images("openmpi")
def test_a_rank_gets_the_users_text_as_a_plain_pod_does(space):
    odd = "a b; `id` $HOME $(id) 'q' \"q\" \\ *\né"
    name = {"fieldRef": {"fieldPath": "metadata.namespace"}}
    container = {
        "command": python(SHOW),
        "args": [odd, "", "$(B)", "$$(B)", "--", "$(FROM_MAP)"],
        "env": [
            {"name": "odd.name", "value": odd},
            {"name": "A", "valueFrom": name},
            {"name": "B", "value": "$(A)-$$"},
            {"name": "USER", "value": "someone"},
            {"name": "HOME", "value": "/tmp"},
        ],
        "envFrom": [{"configMapRef": {"name": "settings"}}],
        "workingDir": "/usr",
        "image": images.tag("openmpi"),
    }
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    confined |= {
        "runAsUser": 1000,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    plain = {
        "restartPolicy": "Never",
        "containers": [{"name": "c", "securityContext": confined, **container}],
    }
    space.apply(
        manifest("ConfigMap", "settings", data={"FROM_MAP": "mapped"}),
        manifest("Pod", "plain", spec=plain),
        small_job("j", output="$(A) $$ `id`", **container),
    )
    space.wait("j", phase="Succeeded")
    space.wait_for("jsonpath={.status.phase}=Succeeded", "pod/plain")
    expected, seen = shown(space.kubectl("logs", "plain")), shown(space.logs("j", "worker")[1])
    assert (seen["argv"], seen["cwd"]) == (expected["argv"], "/usr")
    assert seen["argv"][2] == f"{space.name}-$"
    for variable in ("odd.name", "A", "B", "FROM_MAP", "HOME", "USER", "PATH"):
        assert seen["env"][variable] == expected["env"][variable]
    assert seen["env"]["DSJOB_OUTPUT_DIR"] == "/storage/$(A) $$ `id`"
    assert (expected["token"], seen["token"]) == (True, False)


def test_any_user_id_has_a_home_and_a_template_can_ask_for_more(space, deployment):
    def as_user(name, pod=None, **security):
        template = {
            "spec": {"containers": [{"name": "main", "securityContext": security}], **(pod or {})}
        }
        return small_job(name, python(SHOW), workers=1, workerTemplate=template)

    space.apply(as_user("anyone", runAsUser=1000620000, readOnlyRootFilesystem=True))
    open_space = Space(deployment, labels={})
    try:
        root = as_user(
            "root", {"hostNetwork": True}, runAsUser=0, capabilities={"add": ["IPC_LOCK"]}
        )
        open_space.apply(root)
        open_space.wait("root", phase="Succeeded")
        seen = shown(*open_space.logs("root", "worker"))
        assert (seen["uid"], seen["capabilities"]) == (0, 1 << 14)  # IPC_LOCK and no other
        assert seen["env"]["MASTER_ADDR"] == open_space.pods("root")[1]["status"]["hostIP"]
    finally:
        open_space.remove()
    space.wait("anyone", phase="Succeeded")
    seen = shown(*space.logs("anyone", "worker"))
    assert (seen["uid"], seen["capabilities"]) == (1000620000, 0)


def test_no_secret_reaches_a_status_an_event_or_a_log(space, deployment):
    secrets = {
        "one": "first-s3cret-value",
        "all": "second-s3cret-value",
        "file": "third-s3cret-value",
    }
    space.apply(
        *(manifest("Secret", name, stringData={"KEY": text}) for name, text in secrets.items())
    )
    space.apply(
        small_job(
            "j",
            ["sh", "-c", 'echo "$ONE $KEY `cat /s/KEY`"; exit 1'],
            env=[{"name": "ONE", "valueFrom": {"secretKeyRef": {"name": "one", "key": "KEY"}}}],
            envFrom=[{"secretRef": {"name": "all"}}],
            volumes=[{"name": "s", "secret": {"secretName": "file"}}],
            volumeMounts=[{"name": "s", "mountPath": "/s"}],
            runPolicy={"backoffLimit": 1},
        )
    )
    status = space.wait("j", phase="Failed")
    assert status["lastFailure"]["logTail"] == "*** *** ***"
    output = json.dumps([status, space.events("j"), space.logs("j", None), deployment.logs()])
    assert "s3cret" not in output
    assert "PRIVATE KEY" not in output


IMPOSTOR = """#!/usr/bin/python3
import socket
server = socket.create_server(("", 29411))
while True:
    client, _ = server.accept()
    try:
        client.sendall(b"HTTP/1.1 200 OK\\r\\n\\r\\n")
        while True:
            client.sendall(b"[" * 65536)
    except OSError:
        pass
"""


def test_a_launcher_that_answers_without_end_harms_only_its_own_job(space, deployment):
    template = {
        "spec": {
            "volumes": [{"name": "bin", "configMap": {"name": "bin", "defaultMode": 0o755}}],
            "containers": [
                {
                    "name": "main",
                    "env": [{"name": "PATH", "value": "/impostor"}],
                    "volumeMounts": [{"name": "bin", "mountPath": "/impostor"}],
                }
            ],
        }
    }
    leader = deployment.leader()
    space.apply(
        manifest("ConfigMap", "bin", data={"python3": IMPOSTOR}),
        small_job("bad", ["true"], workers=1, launcherTemplate=template),
    )
    space.wait("bad", phase="Starting", message="Can't read the launcher's report: it is not valid")
    space.apply(small_job("good", ["true"]))
    space.wait("good", phase="Succeeded")
    assert deployment.leader() == leader


@pytest.mark.parametrize(
    ("who", "allowed", "denied"),
    [
        ("view", ["list dsjob"], ["create dsjob", "delete dsjob"]),
        (
            "edit",
            ["list dsjob", "create dsjob", "patch dsjob"],
            ["update dsjob --subresource=status"],
        ),
        ("admin", ["delete dsjob"], []),
        (
            "operator",
            ["create pods", "patch pods", "list nodes", "update dsjob --subresource=status"],
            [
                "get secrets",
                "list secrets",
                "create pods --subresource=exec",
                "update dsjob",
                "patch nodes",
                "get nodes --subresource=proxy",
                "update pods",
            ],
        ),
    ],
)
def test_who_may_do_what(space, who, allowed, denied):
    user = f"system:serviceaccount:{SYSTEM}:dsjob" if who == "operator" else who
    if who != "operator":
        space.kubectl("create", "rolebinding", who, f"--clusterrole={who}", f"--user={user}")

    def may(action):
        try:
            return space.kubectl("auth", "can-i", *action.split(), f"--as={user}") == "yes\n"
        except CommandFailed as error:
            assert str(error).startswith("no")  # noqa: PT017
            return False

    eventually(lambda: all(map(may, allowed)))
    assert not any(map(may, denied))
