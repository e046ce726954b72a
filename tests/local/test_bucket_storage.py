"""Checkpoints in a bucket of a real S3 server, with faults between the two."""

import contextlib
import itertools
import random
import threading

import pytest
import torch

from deepspeed_trainer.budget import Position
from deepspeed_trainer.checkpoint.export import Exporter
from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.manager import CheckpointManager
from deepspeed_trainer.checkpoint.run_directory import RunDirectory, RunIdentity
from deepspeed_trainer.checkpoint.shards import write_shards
from deepspeed_trainer.checkpoint.state import LossScaler, RunState
from deepspeed_trainer.engines.base import WEIGHT, TensorShard
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.storage import retries, transfer
from deepspeed_trainer.storage.base import Range
from deepspeed_trainer.storage.bucket import BucketStorage
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.storage.locations import open_storage
from deepspeed_trainer.storage.object_store import PART_BYTES, ObjectStore
from dsjob_runtime.bucket.serve import Objects
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records
from tests import s3, s3_proxy
from tests.train_jobs import GPT, TEXT
from tests.training import open_gpt

pytestmark = pytest.mark.slow

s3_server, bucket = s3.s3_server, s3.bucket

URL = "s3://data/runs/my run+é"
PREFIX = URL.removeprefix("s3://")


@pytest.fixture
def proxy(bucket, s3_server, monkeypatch):
    with s3_proxy.running(s3_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setattr(retries, "_FIRST_DELAY_SECONDS", 0.001)
        yield proxy


@pytest.fixture(params=["s3", "any scheme"])
def root(request, proxy):
    """The run's URL, through the code for S3, or through that for fsspec's other schemes."""
    if request.param == "s3":
        return open_storage(URL)
    store = ObjectStore.for_url(URL)
    store._filesystem.retries = 1
    store._filesystem.config_kwargs["retries"] = {"total_max_attempts": 1}
    return BucketStorage(store, URL)


class OneRank:
    rank, size = 0, 1

    def run_on_rank_zero(self, action):
        return action()

    def run_on_all(self, action):
        return [action()]


class Model:
    """Stands for an engine. After step N, all its values are N."""

    def __init__(self, step=0, tensors=3):
        self.values = {f"w{n}": torch.full((500,), float(step)) for n in range(tensors)}

    def shards(self):
        return (TensorShard(name, WEIGHT, t, (500,)) for name, t in self.values.items())

    def load(self, fill, updates):
        for shard in self.shards():
            fill(shard)


class Attempt:
    """Takes a run over, as a job does."""

    def __init__(self, root, scratch, number, tensors=3):
        directory, self.tensors = RunDirectory(root, scratch), tensors
        self.fence = Fence(root, RankEnv(storage_dir=scratch, output_dir=scratch, attempt=number))
        self.fence.acquire()
        directory.abort_uploads(self.fence.check)
        identity = RunIdentity("id", {}, {}, {})
        self.checkpoints = CheckpointManager(directory, identity, OneRank(), self.fence, keep=1)
        self.state = self.checkpoints.find_latest()

    def save(self, step):
        folder = self.checkpoints.folder.child(f"step-{step:09d}-a")
        written = write_shards(Model(step, self.tensors).shards(), folder, rank=0)
        self.checkpoints.commit(folder, RunState(LossScaler(1), Position(step=step)), [written])

    def resumed_step(self):
        self.checkpoints.load(model := Model(tensors=self.tensors), self.state)
        step = self.state.position.step
        assert torch.cat([*model.values.values()]).unique().tolist() == [step]
        return step


def uploads(bucket):
    return bucket.list_multipart_uploads(s3.BUCKET)


def test_files_are_written_listed_read_and_removed(root):
    root = root.child(type(root.store).__name__)  # one that has never been used
    assert (root.exists(), root.list("*"), root.files()) == (False, [], {})
    data = random.randbytes(PART_BYTES + 1000)
    with root.child("a").create("large [1]") as file:
        file.write(data[:7])
        file.write(memoryview(data)[7:])
    root.child("ab").write("empty", b"")
    assert (root.list("*"), root.list("a*/empty")) == (["a", "ab"], ["ab/empty"])
    assert (root.exists("a"), root.exists("ab/empty"), root.exists("a/large")) == (
        True,
        True,
        False,
    )
    with root.open("a/large [1]") as file:
        assert file.read() == data
    spans = [(5, 9), (9, 20), (15, 30), (100, PART_BYTES + 500), (PART_BYTES + 999, len(data))]
    ranges = [Range("a/large [1]", a, memoryview(bytearray(b - a))) for a, b in spans]
    root.read_into(ranges[::-1])
    assert all(r.target == data[a:b] for r, (a, b) in zip(ranges, spans, strict=True))
    with pytest.raises(EOFError):
        root.read_into([Range("a/large [1]", len(data) - 1, memoryview(bytearray(2)))])
    with pytest.raises(FileNotFoundError):
        root.read("absent")
    root.child("a").remove_all()
    assert list(root.files()) == ["ab/empty"]


def after_one_save(root, scratch, name):
    """Return a new run, and its first attempt."""
    run = root.child(f"{type(root.store).__name__}-{name}")
    (attempt := Attempt(run, scratch, 1)).save(1)
    return run, attempt


def test_a_kill_after_any_request_leaves_a_whole_checkpoint(root, proxy, bucket, tmp_path):
    resumed = []
    for survivors in itertools.count():
        run, killed = after_one_save(root, tmp_path, f"killed-{survivors}")
        proxy.reset()
        proxy.fault = lambda _, n=survivors: s3_proxy.DENY if len(proxy.requests) > n else None
        with contextlib.suppress(JobError):
            killed.save(2)
        was_killed = len(proxy.requests) > survivors
        proxy.reset()
        resumed.append((attempt := Attempt(run, tmp_path, 2)).resumed_step())
        assert not uploads(bucket)
        attempt.save(3)
        kept = {name.partition("/")[0] for name in run.child("checkpoints").files()}
        assert kept == {"step-000000003-a"}
        if not was_killed:
            break
    assert resumed == sorted(resumed)
    assert set(resumed) == {1, 2}


def test_an_attempt_that_froze_at_any_request_loses_no_checkpoint(root, proxy, tmp_path):
    """The request reaches the server only after a later attempt has taken over."""
    resumed = []
    for frozen_at in itertools.count(1):
        run, stale = after_one_save(root, tmp_path, f"frozen-{frozen_at}")
        later = []

        def take_over(_, run=run, frozen_at=frozen_at, later=later):
            if len(proxy.requests) == frozen_at:
                later.append(Attempt(run, tmp_path, 2))

        proxy.reset()
        proxy.fault = take_over
        try:
            stale.save(2)
        except JobError as error:
            assert "A later attempt has taken over" in str(error)  # noqa: PT017 (it need not fail)
        proxy.reset()
        if not later:
            break
        resumed.append(step := later[0].resumed_step())
        if type(root.store) is not ObjectStore:  # S3 refuses the late commit itself
            assert run.list("checkpoints/*/manifest.json")[-1].split("-")[1] == f"{step:09d}"
        assert Attempt(run, tmp_path, 3).resumed_step() == step
    assert set(resumed) == {1, 2}


def test_a_late_write_of_the_fence_cannot_undo_a_takeover(proxy, tmp_path):
    root, later = open_storage(URL), []

    def take_over_first(request):
        if request.method == "PUT":
            proxy.reset()
            later.append(Attempt(root, tmp_path, number + 1))

    for number in (1, 3):  # with no token yet, and with one
        proxy.fault = take_over_first
        with pytest.raises(JobError, match="A later attempt has taken over"):
            Attempt(root, tmp_path, number)
        later[-1].fence.check()


@pytest.mark.parametrize(
    "fault",
    [s3_proxy.THROTTLE, s3_proxy.DROP, s3_proxy.LOSE_ANSWER, s3_proxy.CUT_ANSWER, s3_proxy.CORRUPT],
)
def test_every_request_is_repeated_after_a_fault(proxy, tmp_path, fault):
    root, lock, failed = open_storage(URL), threading.Lock(), set()

    def fail_every_other(request):
        with lock:
            failed.symmetric_difference_update({key := (request.method, request.path)})
            # A completed upload whose answer is lost starts again under a new ID.
            is_repeat = "uploadId" in request.path and len(proxy.requests) % 3 == 0
            is_data = request.method == "PUT" or fault != s3_proxy.CORRUPT
            return fault if key in failed and is_data and not is_repeat else None

    proxy.fault = fail_every_other
    Attempt(root, tmp_path, 1).save(1)
    assert Attempt(root, tmp_path, 2).resumed_step() == 1
    root.write("large", data := random.randbytes(PART_BYTES + 1))
    with transfer.reading(root, tmp_path) as folder:
        assert (folder / "large").read_bytes() == data


@pytest.mark.parametrize("damage", ["flipped", "short", "missing", "index"])
def test_a_damaged_checkpoint_is_passed_over(root, bucket, tmp_path, damage):
    attempt = Attempt(root, tmp_path, 1)
    attempt.checkpoints._keep = 2
    attempt.save(1)
    attempt.save(2)
    folder = f"{PREFIX}/checkpoints/step-000000002-a"
    file = f"{folder}/{'manifest.json' if damage == 'index' else 'rank-00000-0000.safetensors'}"
    data = bucket.cat_file(file)
    bucket.rm_file(file)
    changes = {
        "flipped": data[:-1] + bytes([data[-1] ^ 1]),
        "short": data[:-1],
        "index": data.replace(b"500, 2000]", b"500, 4000]"),
    }
    if damage in changes:
        assert changes[damage] != data
        bucket.pipe_file(file, changes[damage])
    with records.collect_notices() as notices:
        assert Attempt(root, tmp_path, 2).resumed_step() == 1
    assert [notice.reason for notice in notices] == ["DamagedCheckpoint"]


def test_a_resume_reads_each_byte_once_with_few_requests(proxy, tmp_path):
    root = open_storage(URL)
    Attempt(root, tmp_path, 1, tensors=300).save(1)
    proxy.reset()
    assert Attempt(root, tmp_path, 2, tensors=300).resumed_step() == 1
    assert [r.size for r in proxy.requests if "safetensors" in r.path] == [300 * 500 * 4]


@pytest.mark.parametrize(
    ("url", "variables", "reason", "message"),
    [
        ("s3://absent/run", {}, "StorageNotWritable", "the bucket absent does not exist"),
        (URL, {"AWS_SECRET_ACCESS_KEY": "x"}, "StorageNotWritable", "SignatureDoesNotMatch"),
        (URL, {"AWS_ACCESS_KEY_ID": "x"}, "StorageNotWritable", "InvalidAccessKeyId"),
        ("s3:/data/run", {}, "InvalidSpec", "is not a valid URL"),
        ("oss://data/run", {}, "UnusableImage", "pip install fsspec ossfs"),
    ],
)
def test_a_mistake_fails_at_once_by_name(bucket, monkeypatch, url, variables, reason, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(JobError, match=message) as raised:
        open_storage(url).check(writable=True)
    assert raised.value.failure.reason == reason


def test_every_scheme_tells_a_missing_bucket_from_a_denial(root, proxy):
    root.check(writable=True)
    with pytest.raises(JobError, match="the bucket absent does not exist"):
        BucketStorage(root.store, "s3://absent/run").check(writable=True)
    proxy.fault = lambda _: s3_proxy.DENY
    with pytest.raises(JobError, match="was denied"):
        root.check(writable=False)


def test_an_outage_that_outlasts_the_patience_is_a_failure_to_retry(proxy):
    proxy.fault = lambda _: s3_proxy.THROTTLE
    with retries.retrier.waiting_for(0), pytest.raises(JobError, match="SlowDown") as raised:
        open_storage(URL).read("a")
    assert raised.value.failure.reason == "StorageUnavailable"
    proxy.reset()
    assert not open_storage(URL).exists()


def test_credentials_that_may_not_list_uploads_still_run_with_a_warning(proxy, tmp_path):
    proxy.fault = lambda r: s3_proxy.DENY if r.method == "GET" and "uploads" in r.path else None
    with records.collect_notices() as notices:
        Attempt(open_storage(URL), tmp_path, 1).save(1)
    assert "s3:ListBucketMultipartUploads" in notices[0].message


def test_a_download_of_files_that_change_leaves_nothing(proxy, bucket, tmp_path):
    root = open_storage(URL)
    root.write("a", b"old")
    files = root.files()
    root.write("a", b"new")
    with pytest.raises(JobError, match="changed while it was downloaded"):
        transfer.download(root, tmp_path / "copy", files)
    assert list(tmp_path.rglob("*")) == [tmp_path / "copy"]


def test_a_404_from_an_ingress_is_an_outage(proxy, tmp_path):
    attempt = Attempt(open_storage(URL), tmp_path, 1)
    proxy.reset()
    proxy.fault = lambda _: s3_proxy.NO_ROUTE if len(proxy.requests) < 3 else None
    attempt.fence.check()
    assert len(proxy.requests) == 3

    proxy.reset()
    objects = Objects(URL)  # which a script's folder is synced with
    assert objects.read("absent") is None
    proxy.fault = lambda _: s3_proxy.NO_ROUTE
    with pytest.raises(ConnectionError):
        objects.read(".dsjob-writer")


@pytest.mark.parametrize("request_kind", ["list-type", "DELETE"])
def test_a_stale_attempt_does_not_clear_a_later_ones_model(proxy, tmp_path, request_kind):
    (tmp_path / "corpus.txt").write_text(TEXT)
    model = (root := open_storage(URL)).child("model")
    exporter = Exporter(
        open_gpt(GPT["gpt"], tmp_path),
        frozen=FolderStorage(tmp_path / "frozen"),
        precision="fp32",
        guard=Attempt(root, tmp_path, 1).fence.check,
    )
    model.write("export.json", b"old")
    model.write("model.safetensors", b"old")

    def take_over(request):
        if request_kind in request.method + request.path:
            proxy.reset()
            Attempt(root, tmp_path, 2)
            model.write("model.safetensors", b"new")

    proxy.fault = take_over
    with pytest.raises(JobError, match="A later attempt has taken over"):
        exporter.begin(model)
    assert model.read("model.safetensors") == b"new"


def test_an_upload_that_was_aborted_starts_again(bucket):
    root, aborts = open_storage(URL), [True]

    def abort_once():
        if aborts and aborts.pop():
            root.abort_uploads(["a"], guard=lambda: None)

    root.commit("a", b"data", abort_once)
    assert root.read("a") == b"data"
