"""Images and arrays at a URL, which `vit` and `vlm` download."""

import errno
import functools
import http.server
import threading

import fsspec
import numpy as np
import pytest
import torch

from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.downloads import local_path
from dsjob_runtime.failures import JobError
from tests import s3
from tests.image_classifiers import write_images
from tests.media import vlm, write_media
from tests.training import open_workload

s3_server, bucket = s3.s3_server, s3.bucket

VIT = {"layers": 1, "hidden": 8, "heads": 2, "patch": 4}


@pytest.fixture
def served(tmp_path):
    """A folder, and its URL on a web server."""
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def memory(monkeypatch):
    """fsspec's file system in memory, empty."""
    monkeypatch.setattr(type(system := fsspec.filesystem("memory")), "store", {})
    monkeypatch.setattr(type(system), "pseudo_dirs", [""])
    return system


def context_in(storage, run="run"):
    return Context(seed=0, storage=storage, cache=storage / run, shared_cache=storage / "shared")


def open_vit(storage, **data):
    storage.mkdir(exist_ok=True)
    return open_workload("vit", {"model": VIT, "data": {"size": [8, 8]} | data}, storage)


def assert_same_data(first, second):
    assert first.data_fingerprints() == second.data_fingerprints()
    samples = first.training_samples(), second.training_samples()
    torch.testing.assert_close(
        *(s.batch(range(len(s)), 0).tensors for s in samples), atol=0, rtol=0
    )


@pytest.mark.parametrize("url", ["memory://set/images", "memory://set/images/"])
def test_an_image_folder_is_the_same_at_a_url(tmp_path, memory, url):
    write_images(tmp_path / "images")
    memory.put(str(tmp_path / "images"), "/set/images", recursive=True)
    memory.pipe("/set/images-old/ant/0.png", b"not an image")
    assert_same_data(open_vit(tmp_path / "empty", path=url), open_vit(tmp_path, path="images"))


def test_arrays_are_selected_from_a_signed_url(tmp_path, served, capsys):
    folder, url = served
    arrays = np.random.default_rng(0).normal(size=(2, 6, 8, 8, 3))
    np.savez(folder / "set.npz", x=arrays[0], other=arrays[1], y=np.arange(6) % 2, z=np.arange(6))
    signed = f"{url}/set.npz?signature=secret"
    remote = open_vit(tmp_path / "empty", path=f"{signed}#x", labels=f"{signed}#y")
    assert_same_data(remote, open_vit(folder, path="set.npz#x", labels="set.npz#y"))
    assert capsys.readouterr().out.count(f"Downloading 1 file(s) from {url}/set.npz\n") == 1


def test_images_and_videos_are_the_same_at_a_url(tmp_path, memory):
    write_media(tmp_path)
    memory.put(str(tmp_path / "media"), "/media", recursive=True)
    data = {"path": "memory://media/records.json", "mediaRoot": "memory://media"}
    (empty := tmp_path / "empty").mkdir()
    remote = open_workload("vlm", vlm(data=data), empty)
    assert_same_data(remote, open_workload("vlm", vlm(), tmp_path))


def test_a_later_job_does_not_trust_a_copy_that_only_its_size_vouches_for(tmp_path, served):
    folder, url = served
    for run, contents in ("first", "old"), ("second", "new"):
        (folder / "a.npy").write_text(contents)
        assert local_path("data", f"{url}/a.npy", context_in(tmp_path, run)).read_text() == contents


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "spec.train.data: there is no file at or under memory://set"),
        ({"/set/../../../a.png": b""}, "can't be a file in a folder"),
    ],
)
def test_a_bad_url_is_invalid_data(tmp_path, memory, files, message):
    memory.pipe(files)
    with pytest.raises(JobError, match=message) as caught:
        local_path("data", "memory://set", context_in(tmp_path))
    assert caught.value.failure.reason == "InvalidData"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "raised"),
    [(ConnectionResetError(), JobError), (OSError(errno.ENOSPC, "No space left"), OSError)],
)
def test_a_download_that_fails_halfway_leaves_no_copy(tmp_path, memory, error, raised):
    memory.pipe({"/set/a": b"a", "/set/b": b"b"})
    get_file = memory.get_file

    def fail_on_b(remote, local, **_):
        if remote.endswith("b"):
            raise error
        get_file(remote, local)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "get_file", fail_on_b)
        with pytest.raises(raised):
            local_path("data", "memory://set", context_in(tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    copy = local_path("data", "memory://set", context_in(tmp_path))
    assert {path.name: path.read_text() for path in copy.iterdir()} == {"a": "a", "b": "b"}


@pytest.mark.slow
def test_jobs_share_a_copy_from_a_bucket_until_a_file_changes(tmp_path, bucket):
    files = {"cat/a [1]*.png": b"one", "cat/é #?%20.png": b"two", "dog/b.png": b""}
    bucket.pipe({f"data/set/{name}": contents for name, contents in files.items()})
    bucket.call_s3("put_object", Bucket="data", Key="set/cat/")

    def copy_for(run):
        type(bucket).clear_instance_cache()  # as in a new process
        return local_path("data", "s3://data/set", context_in(tmp_path, run))

    first = copy_for("first")
    assert {str(p.relative_to(first)): p.read_bytes() for p in first.glob("*/*")} == files
    assert copy_for("second") == first
    bucket.pipe("data/set/cat/a [1]*.png", b"new")
    assert (copy_for("third") / "cat/a [1]*.png").read_bytes() == b"new"
