"""Pushing the final export, to a mock of the Hub on loopback."""

import base64
import http.server
import json
import threading
import urllib.parse

import pytest

from tests.helpers import ONE_THREAD
from tests.train_jobs import spirals

pytestmark = pytest.mark.slow
TOKEN, COMMIT = "dummy-token", "c" * 40
ENV = [
    *ONE_THREAD,
    {"name": "HF_TOKEN", "value": TOKEN},
    {"name": "HF_HUB_DISABLE_XET", "value": "1"},
    {"name": "HF_HUB_DISABLE_TELEMETRY", "value": "1"},
]


class Hub(http.server.BaseHTTPRequestHandler):
    """Repositories of `us`, which TOKEN can write to, and of others, which it can only read."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(urllib.parse.urlparse(self.path).path.split("/")[2:], body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(text := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def answer(self, path, body):
        server, url = self.server, self.server.url
        if self.headers["Authorization"] != f"Bearer {server.token}":
            return 401, {"error": "Invalid credentials"}
        if server.is_down:
            return 503, {"error": "Unavailable"}
        if path == ["repos", "create"]:
            given = json.loads(body)
            name = f"{given['organization']}/{given['name']}"
            if name in server.repositories:
                return 409, {"url": f"{url}/{name}"}
            is_private = given.get("private") or given.get("visibility") == "private"
            server.repositories[name] = {"private": is_private, "files": {}}
            return 200, {"url": f"{url}/{name}"}
        name = "/".join(path[1:3])
        files = server.repositories[name]["files"]
        match path[3:]:
            case [] | ["revision", _]:
                return 200, {"id": name, "private": server.repositories[name]["private"]}
            case ["auth-check", "write"]:
                return 200 if name.startswith("us/") else 403, {}
            case ["tree", *_]:
                return 200, [{"type": "file", "path": n, "size": 1, "oid": n} for n in files]
            case ["preupload", _]:
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [file | mode for file in json.loads(body)["files"]]}
            case ["commit", "main"]:
                for line in map(json.loads, body.splitlines()):
                    if line["key"] == "file":
                        files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                    elif line["key"] == "deletedFile":
                        del files[line["value"]["path"]]
                return 200, {"commitUrl": f"{url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        return 404, {}


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.token, server.is_down = {}, TOKEN, False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def train(module_runner, hub, request):
    def train(repository="us/model", settings=None, **case):
        name = f"{request.node.originalname}-{len(module_runner.cases)}"
        export = {"hub": {"repository": repository, "endpoint": hub.url, **(settings or {})}}
        config = spirals(engine="torch", export=export) | {"stop": {"steps": 4}}
        module_runner.define({name: {"train": config, **case}}, env=ENV, ranksPerWorker=2)
        return module_runner.files(name)

    return train


def exported(files):
    return {file.name: file.read_bytes() for file in (files.folder / "model").iterdir()}


@pytest.mark.parametrize(("settings", "is_private"), [({}, True), ({"private": False}, False)])
def test_the_export_goes_to_a_new_repository(hub, train, settings, is_private):
    files = train(settings=settings)
    assert files.result["hub"] == {"repository": "us/model", "commit": COMMIT}
    assert hub.repositories == {"us/model": {"private": is_private, "files": exported(files)}}
    assert not any(TOKEN in file.read_text() for file in files.folder.glob("*.json"))


def test_an_earlier_model_is_replaced_and_its_card_is_kept(hub, train):
    earlier = ["README.md", "scores.json", "model-00001-of-00002.safetensors"]
    earlier.append("model.safetensors.index.json")
    hub.repositories["us/model"] = {"private": True, "files": dict.fromkeys(earlier, b"old")}
    files = train()
    kept = dict.fromkeys(["README.md", "scores.json"], b"old")
    assert hub.repositories["us/model"]["files"] == exported(files) | kept


@pytest.mark.parametrize(
    ("repository", "server", "reason", "message"),
    [
        ("us/model", {"token": "another"}, "AccessDenied", "refused the token in HF_TOKEN (401)"),
        ("others/model", {}, "AccessDenied", "(403), which needs write access"),
        ("us/public", {}, "InvalidSpec", "exists and is public"),
        ("us/model", {"is_down": True}, "UploadFailed", "can't write to us/model"),
    ],
)
def test_a_push_that_would_fail_does_so_before_the_first_step(
    hub, train, repository, server, reason, message
):
    hub.repositories["others/model"] = {"private": True, "files": {}}
    hub.repositories["us/public"] = {"private": False, "files": {}}
    vars(hub).update(server)
    files = train(repository)
    assert files.seen["failure"]["reason"] == reason
    assert message in files.seen["failure"]["message"]
    assert not files.lines


def test_a_run_resumes_in_an_outage_and_a_retry_only_pushes(hub, train):
    half = train(stopAt=2)
    hub.is_down = True
    trained = train(copy=half.folder.name)
    assert "HubUnreachable" in trained.seen["notices"]
    assert trained.seen["failure"]["reason"] == "UploadFailed"
    assert len(trained.lines) == 4
    assert not (trained.folder / "result.json").exists()

    hub.is_down = False
    retried = train(copy=trained.folder.name)
    assert retried.lines == trained.lines
    assert hub.repositories["us/model"]["files"] == exported(retried)
    assert retried.result["hub"]["commit"] == COMMIT
