"""Tokenization shared among ranks and cores, and the cache that later jobs reuse."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from deepspeed_trainer.contracts import CacheGroup, Context, Share
from deepspeed_trainer.data.sources import find_sources
from deepspeed_trainer.data.text import cache, tokenization
from dsjob_runtime.failures import JobError
from tests.chats import CHATML, samples_of, tokenizer_for, turns
from tests.data_files import jsonl, parquet

RECORDS = [turns(f"question {n}", "answer " * (n % 7)) for n in range(90)]


class ThreadGroup(CacheGroup):
    """One of several ranks that are threads. tests/local has the same on MPI."""

    def __init__(self, rank, barrier, outcomes):
        self.share = Share(rank, barrier.parties)
        self._barrier, self._outcomes = barrier, outcomes

    def run_on_all(self, action):
        try:
            with _ONE_AT_A_TIME:
                self._outcomes[self.share.rank] = action()
        except JobError as error:
            self._outcomes[self.share.rank] = error
        self._barrier.wait(60)
        outcomes = [self._outcomes[rank] for rank in range(self.share.ranks)]
        self._barrier.wait(60)
        if error := next((o for o in outcomes if isinstance(o, JobError)), None):
            raise error
        return outcomes


_ONE_AT_A_TIME = threading.Lock()  # a real rank has a process to itself


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Tokenize the folder `data` in small chunks, and return the corpus."""
    monkeypatch.setattr(cache, "_CHUNK_CHARACTERS", 10_000)
    monkeypatch.setattr(cache, "_MIN_GROUP_BYTES", 2000)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text(jsonl(*RECORDS[:60]))
    (tmp_path / "data/b.jsonl").write_text(jsonl(*RECORDS[60:62]))
    (tmp_path / "data/c.parquet").write_bytes(parquet(RECORDS[62:]))
    rules = tokenization.Tokenization(
        tokenizer=tokenizer_for(CHATML), workload="gpt", text_field=None, separator=None, length=60
    )

    def load_corpus(ranks=1, cores=1):
        barrier, outcomes = threading.Barrier(ranks), {}
        sources = find_sources("gpt.data", "data", tmp_path, tokenization.SUFFIXES)

        def on_rank(rank):
            group = ThreadGroup(rank, barrier, outcomes)
            group.cores = cores
            context = Context(0, tmp_path, tmp_path / f"cache-{ranks}-{cores}", group=group)
            return cache.load("gpt.data", [] if rank else sources, rules, context)

        if ranks == 1:
            return on_rank(0)
        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(on_rank, range(ranks)))[-1]

    return load_corpus


@pytest.mark.parametrize(("ranks", "cores"), [(1, 2), (2, 1), (3, 1), (16, 1)])
def test_any_number_of_ranks_and_cores_gives_the_same_corpus(load, ranks, cores):
    alone, shared = load(), load(ranks, cores)
    assert alone.index.summary.records == len(RECORDS)
    assert alone.index.summary.truncated
    assert alone.index.summary.findings.tallies
    for file in alone.folder.iterdir():
        assert (shared.folder / file.name).read_bytes() == file.read_bytes()
    assert list(shared.folder.parent.iterdir()) == [shared.folder]


def test_the_ranks_share_the_work_evenly(load, monkeypatch):
    work, encode = {}, tokenization.Tokenization.encode

    def counting(self, items):
        work[threading.get_ident()] = work.get(threading.get_ident(), 0) + len(items)
        return encode(self, items)

    monkeypatch.setattr(tokenization.Tokenization, "encode", counting)
    load(ranks=3)
    assert sorted(work.values()) == [30, 30, 30]


@pytest.mark.parametrize(("ranks", "cores"), [(1, 2), (3, 1)])
def test_a_bad_record_fails_every_rank_and_leaves_nothing(load, tmp_path, ranks, cores):
    (tmp_path / "data/a.jsonl").write_text(jsonl(*RECORDS[:40], turns("a", 7), *RECORDS))
    with pytest.raises(JobError, match=r"a\.jsonl, line 41: in messages\[1\]"):
        load(ranks, cores)
    assert list((tmp_path / f"cache-{ranks}-{cores}").iterdir()) == []


def test_later_jobs_reuse_the_tokens_and_never_touch_those_of_others(open_data, notices, capsys):
    shared = open_data.storage / "shared"

    def job(name, files, **data):
        context = {"cache": name, "shared_cache": shared}
        data = {"path": "a.jsonl", "chatTemplate": CHATML, "sequenceLength": 99} | data
        workload = open_data(files, "words", context, **data)
        return samples_of(workload), "Tokenized" in capsys.readouterr().out

    first, tokenized = job("one", {"a.jsonl": jsonl(turns("a", ""))})
    assert tokenized
    files = {file: file.stat() for file in shared.glob("*/*")}
    notices.clear()
    assert job("two", {}) == (first, False)
    assert "EmptyAnswers" in notices  # a warning is kept with the tokens

    assert job("one", {}, sequenceLength=98)[1]
    assert job("one", {}, chatTemplate=" " + CHATML)[1]
    before = (open_data.storage / "a.jsonl").stat()
    (open_data.storage / "a.jsonl").write_text(jsonl(turns("b", "")))
    os.utime(open_data.storage / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job("one", {})[0] != first
    assert all(file.stat().st_mtime_ns == was.st_mtime_ns for file, was in files.items())

    for index in shared.glob("*/index.json"):  # as if the job had been killed while writing it
        index.write_bytes(index.read_bytes()[:20])
    assert job("one", {})[1]
