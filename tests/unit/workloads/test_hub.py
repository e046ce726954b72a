"""Downloads from a mirror of the hub, served on loopback."""

import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import huggingface_hub
import pytest

from tests.language_models import Run, assert_same_logits, load, read_json, save_model
from tests.training import predictions

LISTED, SERVED = "a" * 40, "b" * 40


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serve hub/NAME as us/NAME, whose index names a missing commit. Yields the downloads."""
    downloads = []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.urlparse(self.path).path
            name, kind, revision, *file = path.partition("/us/")[2].split("/") + [""] * 3
            folder, body = tmp_path / "hub" / name, None
            if kind in ("revision", ""):
                body = json.dumps({"id": f"us/{name}", "sha": LISTED}).encode()
            elif kind == "tree" and revision == SERVED:
                entries = [
                    {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.name}
                    for f in folder.iterdir()
                ]
                body = json.dumps(entries).encode()
            elif kind == "resolve" and revision != LISTED and (folder / file[0]).exists():
                body = (folder / file[0]).read_bytes()
                downloads.append(file[0])
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", SERVED)
            self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if body and self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        yield downloads
        server.shutdown()


def test_a_model_and_an_adapter_come_from_the_commit_that_a_mirror_serves(tmp_path, mirror):
    save_model(base := tmp_path / "hub/model")
    for file in base.glob("model-*"):  # as some publishers name their shards
        file.rename(base / file.name.replace("model-", "part-"))
    index = base / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-", "part-"))
    (base / "pytorch_model.bin").write_text("never needed")
    options = {"model": {"pretrained": "us/model"}, "lora": {}}

    Run(tmp_path, context={"needs_weights": False}, **options)
    assert not [name for name in mirror if name.endswith((".safetensors", ".bin"))]
    run = Run(tmp_path, **options)
    assert "pytorch_model.bin" not in mirror
    assert_same_logits(run.model, load(base))

    export = run.train().export(adapter_only=True)
    config = read_json(export / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("us/model", SERVED)
    mirror.clear()
    (tmp_path / "ask.txt").write_text("Tide?")
    assert len(predictions(export, tmp_path / "ask.txt", tokens=1)) == 1
    assert not mirror

    shutil.copytree(export, tmp_path / "hub/adapter")
    second = Run(tmp_path, "second", **options | {"lora": {"adapter": "us/adapter"}})
    assert_same_logits(second.model, run.model)
    third = Run(tmp_path, "third", context={"init_from": "run/model"}, **options)
    assert_same_logits(third.model, run.model)
