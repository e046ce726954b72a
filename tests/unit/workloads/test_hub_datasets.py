"""`gpt.data.dataset`, against a mock of the Hub's API on loopback."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import datasets
import huggingface_hub
import pytest

from dsjob_runtime.failures import JobError
from tests.chats import CHATML, samples_of, turns
from tests.data_files import jsonl, parquet

CARD = b"""---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: other
  data_files:
  - {split: train, path: other/*}
---
"""
OLD, NEW = "a" * 40, "b" * 40
COMMITS = {
    OLD: {"train.jsonl": jsonl(turns("q", "old")).encode()},  # with no card
    NEW: {
        "README.md": CARD,
        "data/train-0.parquet": parquet([turns("q", "one")]),
        "data/train-1.parquet": parquet([turns("q", "two")]),
        "data/test-0.parquet": parquet([turns("q", "held")]),
        "other/part.parquet": parquet([turns("q", "other")]),
    },
}


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(url.path)
        self.server.requests.append(path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if not (
            match := re.fullmatch(r"(?:/api)?/datasets/us/chats(?:/([\w-]+)/(\w+)/?(.*))?", path)
        ):
            status = 403 if "/us/gated" in path else 404
            return self.answer(b"", status, **{"X-Error-Code": "RepoNotFound"})
        action, revision, file = match.groups()
        commit = self.server.main if revision in (None, "main") else revision
        if not (files := COMMITS.get(commit)):
            return self.answer(b"", 404, **{"X-Error-Code": "RevisionNotFound"})
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries += [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
        if action in (None, "revision"):
            return self.answer(json.dumps({"id": "us/chats", "sha": commit}).encode())
        if action == "paths-info":
            return self.answer(
                json.dumps([e for e in entries if e["path"] in urllib.parse.unquote(body)]).encode()
            )
        if action == "tree" and (not file or file in folders):
            deep = "recursive=true" in url.query.lower()
            inside = [e for e in entries if e["path"].startswith(file) and e["path"] != file]
            listed = [e for e in inside if deep or e["path"].rpartition("/")[0] == file]
            return self.answer(json.dumps(listed).encode())
        if file in files:
            etag = hashlib.sha1(files[file]).hexdigest()
            return self.answer(files[file], **{"X-Repo-Commit": commit, "ETag": f'"{etag}"'})
        return self.answer(b"", 404, **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_HEAD = do_POST = do_GET

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.main = [], NEW
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The libraries read HF_ENDPOINT when they are imported.
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        yield server
        server.shutdown()


@pytest.fixture
def open_dataset(open_data, hub):
    def open_named(pins=None, **data):
        data = {"dataset": "us/chats", "chatTemplate": CHATML, "sequenceLength": 99} | data
        return open_data({}, "words", {"pins": {} if pins is None else pins}, **data)

    return open_named


def answers(workload):
    return [re.search("⟦(.*)<", sample)[1] for sample in samples_of(workload)]


def test_the_cards_splits_and_subsets_are_followed(open_dataset, hub):
    assert answers(open_dataset()) == ["one", "two"]
    assert not any("resolve" in path and "test-0" in path for path in hub.requests)
    assert len(open_dataset(validationSplit="test").validation_samples()) == 1
    assert answers(open_dataset(subset="other")) == ["other"]
    assert answers(open_dataset(revision=OLD)) == ["old"]


def test_a_run_keeps_its_commit_and_restarts_without_the_hub(open_dataset, hub):
    hub.main, pins = OLD, {}
    assert answers(open_dataset(pins)) == ["old"]
    hub.main, hub.requests = NEW, []
    assert answers(open_dataset(pins)) == ["old"]
    assert hub.requests == []


@pytest.mark.parametrize(
    ("data", "reason", "message"),
    [
        ({"dataset": "us/none"}, "InvalidData", "the hub has no dataset us/none"),
        ({"dataset": "us/gated"}, "AccessDenied", "HF_TOKEN"),
        ({"revision": "v2"}, "InvalidData", "not that revision"),
        ({"split": "dev"}, "InvalidData", "no split 'dev', only train, test"),
        ({"subset": "third"}, "InvalidData", "'third' not found.*other"),
    ],
)
def test_errors_are_named(open_dataset, data, reason, message):
    with pytest.raises(JobError, match=rf"spec\.train\.gpt\.data\.dataset: .*{message}") as raised:
        open_dataset(**data)
    assert raised.value.failure.reason == reason
