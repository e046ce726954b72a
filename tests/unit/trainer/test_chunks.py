"""The chunked engine's layout, budgets and store."""

import contextlib
import errno
import itertools
import os
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_trainer.config.chunks import parse_size
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.chunked.budgets import Limit, minimum_budgets
from deepspeed_trainer.engines.chunked.kinds import Needs
from deepspeed_trainer.engines.chunked.layout import lay_out
from deepspeed_trainer.engines.chunked.store import Store
from deepspeed_trainer.engines.chunked.tiers import DISK, GPU, HOST, Disk, Memory
from deepspeed_trainer.engines.chunked.trace import Key
from deepspeed_trainer.engines.conflicts import conflicts
from dsjob_runtime.failures import JobError
from dsjob_runtime.host.memory import cgroup_memory
from tests.train_jobs import gpt
from tests.training import GPUS

PAGE, CPU = 4096, torch.device("cpu")
SIZES = {"small": PAGE, "middle": 2 * PAGE, "large": 3 * PAGE}
KEYS = [Key(kind, chunk) for kind in SIZES for chunk in range(4)]
RECOMPUTABLE = [Key("large", 8), Key("small", 9)]
NEEDS = Needs(state=24 * PAGE, in_use=9 * PAGE, largest=3 * PAGE)
quick = settings(derandomize=True, max_examples=100, deadline=None)


@quick
@given(st.lists(st.tuples(st.integers(0, 9000), st.booleans()), min_size=1), st.integers(1, 5))
def test_the_shards_cover_each_element_once(tensors, ranks):
    parameters = {
        str(number): torch.empty(count, device="meta", requires_grad=is_trained)
        for number, (count, is_trained) in enumerate(tensors)
    }
    layout = lay_out(parameters, ranks)
    covered = dict.fromkeys(parameters, 0)
    for chunk, rank in itertools.product(range(len(layout.chunks)), range(ranks)):
        end = 0
        for slot, start, span in layout.parts(chunk, rank):
            assert end <= span.start < span.stop <= layout.shard
            assert start == covered[slot.name]
            assert parameters[slot.name].requires_grad == (chunk < layout.trained)
            covered[slot.name], end = start + span.stop - span.start, span.stop
    assert covered == {name: p.numel() for name, p in parameters.items()}
    assert 2 * layout.shard % PAGE == 0


@pytest.mark.parametrize("hidden", [768, 2048, 12288])
def test_the_chunk_size_wastes_little_memory(hidden):
    block = [hidden] * 2 + [hidden * hidden] * 4 + [hidden * hidden * 8 // 3] * 3
    counts = [32000 * hidden, *block * (hidden // 64), 32000 * hidden]
    layout = lay_out({str(n): torch.empty(c, device="meta") for n, c in enumerate(counts)}, 8)
    assert layout.size * len(layout.chunks) < 1.15 * sum(counts)


class CheckedMemory(Memory):
    """Fails any move that would exceed the budget."""

    def acquire(self, size):
        buffer = super().acquire(size)
        assert self.allocated <= self.budget
        return buffer


@contextlib.contextmanager
def open_store(budgets):
    """Open a store. Without a GPU, a second pool of host memory acts as the fastest tier."""
    devices = {GPU: torch.device("cuda", 0) if GPUS else CPU, HOST: CPU}
    memories = [
        CheckedMemory(tier, devices[tier], size, pins=bool(GPUS) and tier == HOST)
        for tier, size in budgets.items()
        if tier != DISK
    ]
    disk = Disk(Path(tempfile.gettempdir()), budgets[DISK]) if DISK in budgets else None
    with contextlib.closing(Store(SIZES, memories, disk)) as store:
        yield store


actions = st.tuples(
    st.sampled_from(["read", "change", "change", "discard"]),
    st.lists(st.sampled_from(KEYS + RECOMPUTABLE), min_size=1, max_size=3, unique=True),
    st.integers(0, 1),
)


@quick
@given(
    tiers=st.sampled_from([(HOST, DISK), (GPU, HOST, DISK), (GPU, HOST), (HOST,)]),
    gpu=st.integers(9, 20),
    steps=st.lists(st.lists(actions, min_size=10, max_size=40), min_size=1, max_size=3),
)
def test_no_budget_is_exceeded_and_no_chunk_in_use_moves(tiers, gpu, steps):
    """Uses the minimum budgets, with steps that follow the trace and steps that don't."""
    limits = {tier: Limit(gpu * PAGE if tier == GPU else 1 << 30) for tier in tiers}
    expected, stamps = {}, itertools.cycle(range(1, 256))

    def use(store, holds, key, tier, write):
        value = expected.get(key, 0) if key in store or key not in RECOMPUTABLE else 0
        hold = store.hold(key, tier=tier, write=write, recomputable=key in RECOMPUTABLE)
        (buffer,) = holds.enter_context(hold)
        assert buffer.unique().tolist() == [value]
        expected[key] = next(stamps) if write else value
        return buffer.fill_(expected[key])

    with open_store(minimum_budgets(NEEDS, limits)) as store:
        for step in [[("change", [key], 0) for key in KEYS], *steps, steps[-1], steps[0]]:
            with store.tracing(learns=True):
                for action, keys, tier in step:
                    if action == "discard":
                        store.discard(keys[0])
                        expected.pop(keys[0], None)
                        continue
                    tier %= len(store.memories)
                    with store.placements() as moves, contextlib.ExitStack() as holds:
                        held = {}
                        for key in keys:  # one by one, so that the later ones evict and prefetch
                            buffer = use(store, holds, key, tier, action == "change")
                            held[key] = buffer, len(moves)
                        store._mover.synchronize()
                        for key, (buffer, since) in held.items():
                            assert key not in [(m.kind, m.chunk) for m in moves[since:]]
                            assert buffer.unique().tolist() == [expected[key]]
                    stats = store.stats()
                    assert all(stats.held[t] <= stats.budgets[t] for t in stats.held)
        if store.disk:
            assert os.fstat(store.disk.file._file.fileno()).st_size <= store.disk.budget


def cycle(store, count):
    """Write to `count` chunks in one step, and return how many were read from the disk."""
    with store.tracing(learns=True):
        for chunk in range(count):
            with store.hold(Key("large", chunk), write=True):
                pass
    return store.stats().moved.get("disk-host", 0) // SIZES["large"]


def test_eviction_by_the_trace_reads_less_than_lru():
    with open_store({HOST: 40 * SIZES["large"], DISK: 1 << 20}) as store:
        reads = [cycle(store, 50) for _ in range(6)]
    # LRU would read all 50 in each step. Ten don't fit, and ten are prefetched.
    assert 10 <= min(reads[2:]) <= max(reads[2:]) <= 25


def test_a_chunk_is_prefetched_in_the_background(monkeypatch):
    with open_store({HOST: 4 * SIZES["large"], DISK: 1 << 20}) as store:
        cycle(store, 12)
        read, gate = store.disk.file.read, threading.Event()
        with store.tracing(learns=True), store.placements() as moves:
            with store.hold(Key("large", 0)):
                pass
            store._mover.synchronize()
            assert [move.tier for move in moves if move.chunk == 1] == [DISK, HOST]
            monkeypatch.setattr(store.disk.file, "read", lambda *a: (gate.wait(60), read(*a)))
            with store.hold(Key("large", 1)):  # while the disk is stuck
                gate.set()
                assert [move.tier for move in moves if move.chunk == 11] == [HOST, DISK]


def test_placements_include_moves_still_pending_when_the_block_ends(monkeypatch):
    with open_store({HOST: SIZES["large"]}) as store:
        cycle(store, 1)
        mover, unblocked = store._mover, threading.Event()
        synchronize = mover.synchronize
        with store.placements() as moves:
            # The mover stays busy until something waits for it.
            monkeypatch.setattr(mover, "synchronize", lambda: (unblocked.set(), synchronize()))
            mover.submit(lambda: unblocked.wait(60))
            store.discard(Key("large", 0))
            assert [move.tier for move in moves] == [HOST]
        assert [move.tier for move in moves] == [HOST, None]


def test_a_smaller_budget_frees_memory_at_once():
    with open_store({HOST: 8 * SIZES["large"], DISK: 1 << 20}) as store:
        cycle(store, 8)
        store.set_budget(host := store.memories[0], 2 * SIZES["large"])
        assert host.allocated == host.budget


def test_a_write_that_fails_in_the_background_is_raised():
    with (
        open_store({HOST: SIZES["large"], DISK: 1 << 20}) as store,
        open("/dev/full", "wb") as full,
    ):
        os.dup2(full.fileno(), store.disk.file._file.fileno())
        with pytest.raises(OSError, match=tempfile.gettempdir()) as raised:
            cycle(store, 2)
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({HOST: Limit(1 << 30, 1000, 2)}, "need chunks.hostMemory of at least 72Ki."),
        ({HOST: Limit(2048)}, "need 36Ki of each worker's memory, where 2Ki is free"),
        ({GPU: Limit(1 << 30, 0), HOST: Limit(1 << 30)}, "chunks.gpuMemory of at least 36Ki"),
        ({HOST: Limit(1 << 30, 40960)}, "at least 132Ki, or else chunks.path on a disk with 96Ki"),
        ({HOST: Limit(40960), DISK: Limit(1024)}, "or else 96Ki in chunks.path, where 1Ki is free"),
        ({GPU: Limit(40960), HOST: Limit(1 << 30, 49152)}, "chunks.hostMemory of at least 116Ki"),
    ],
)
def test_a_capacity_error_names_the_size_that_would_fit(limits, message):
    with pytest.raises(JobError, match=message):
        minimum_budgets(NEEDS, limits)


def test_sizes_are_parsed_as_kubernetes_quantities():
    assert list(map(parse_size, ["2Ki", "1.5Gi", "3k", "2T", None])) == [
        2048,
        3 << 29,
        3000,
        2 * 10**12,
        None,
    ]


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({}, None),
        ({"parallel": {"zero": 3}}, "parallel.zero"),
        ({"parallel": {"tensor": 2}}, "parallel.tensor"),
        ({"parallel": {"pipeline": 2}}, "parallel.pipeline"),
        ({"parallel": {"sequence": 2}}, "parallel.sequence"),
        ({"parallel": {"shardGroupSize": 2}}, "parallel.shardGroupSize"),
        ({"offload": {"optimizer": "cpu"}}, "offload"),
        ({"optimizer": {"name": "lamb"}}, "optimizer.name"),
        ({"compile": True}, "compile"),
        ({"chunks": {"diskSpace": "1Gi"}}, "chunks.diskSpace"),
        ({"engine": "deepspeed", "chunks": {"path": "disk"}}, "chunks"),
    ],
)
def test_unsupported_settings_are_rejected(changes, field):
    train = Train.model_validate(gpt(**{"engine": "chunked"} | changes))
    assert next((name for name, _ in conflicts(train, 2)), None) == field


@pytest.mark.parametrize(
    ("member", "root", "limit", "unlimited", "used"),
    [
        ("0::/pod/job", ".", "memory.max", "max", "anon"),
        ("4:memory:/pod/job", "memory", "memory.limit_in_bytes", 1 << 63, "total_rss"),
    ],
)
def test_the_limit_of_a_parent_cgroup_applies(tmp_path, member, root, limit, unlimited, used):
    (membership := tmp_path / "membership").write_text(f"2:cpu:/other\n{member}\n")
    for group, maximum, size in ((".", 9000, 500), ("pod", 900, 300), ("pod/job", unlimited, 100)):
        (folder := tmp_path / root / group).mkdir(exist_ok=True)
        (folder / limit).write_text(str(maximum))
        (folder / "memory.stat").write_text(f"{used} {size}")
    assert cgroup_memory(tmp_path, membership) == (300, 900)
