"""The parts of the trainer that can be tested without starting ranks."""

import itertools
import json
import math
import subprocess
import sys
import threading
import typing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_trainer.budget import Budget, Length, Position
from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.checkpoint.run_directory import RunDirectory
from deepspeed_trainer.checkpoint.shards import pack, write_files
from deepspeed_trainer.checkpoint.state import LossScaler
from deepspeed_trainer.config.optimizer import LossScale, Optimizer, Schedule
from deepspeed_trainer.config.span import Interval, Span, Stop
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Samples, Work
from deepspeed_trainer.data.loader import micro_batches, prefetch, total_work
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.data.splits import hold_out
from deepspeed_trainer.engines.base import WEIGHT, Block, TensorShard
from deepspeed_trainer.engines.optimizers import build_optimizer, set_rates
from deepspeed_trainer.engines.registry import ENGINES
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.metrics.history import History
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.training.schedule import LRSchedule
from dsjob_runtime.failures import JobError
from dsjob_runtime.perf.device import peak_flops
from tests.helpers import example

quick = settings(derandomize=True, max_examples=60, deadline=None)


def lengths_of(samples):
    return np.random.default_rng(0).integers(1, 500, samples)


@quick
@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 7), st.integers(0, 3), st.booleans())
def test_an_epoch_takes_each_sample_once_on_any_number_of_ranks(
    samples, batch, ranks, epoch, grouped
):
    order, taken = SampleOrder(samples, batch, 1, lengths_of(samples) if grouped else None), []
    for step in range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1):
        shares = [index for rank in range(ranks) for index in order.share(step, rank, ranks)]
        assert sorted(shares) == sorted(order.share(step))
        assert len(shares) == order.size(step)
        taken += shares
    assert sorted(taken) == list(range(samples))


def test_the_sample_order_never_changes():
    order = SampleOrder(1000, 4, seed=0)
    assert order.share(1) == [407, 403, 530, 191]
    assert order.share(1) != order.share(251) != SampleOrder(1000, 4, seed=1).share(251)
    assert SampleOrder(1000, 4, seed=None).share(252) == [4, 5, 6, 7]
    assert max(SampleOrder(10**12, 64, seed=0).share(10**9)) > 10**11


def test_grouping_by_length_saves_padding_and_takes_the_longest_first():
    lengths = lengths_of(4000)

    def padding(order):
        steps = [lengths[order.share(step)] for step in range(1, order.steps_per_epoch + 1)]
        return sum((step.max() - step).sum() for step in steps)

    grouped = SampleOrder(4000, 16, 0, lengths)
    assert padding(grouped) < padding(SampleOrder(4000, 16, 0)) / 20
    assert lengths[grouped.share(1)[0]] == lengths[grouped.share(251)[0]] == lengths.max()


class Numbers(Samples):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def batch(self, indices, epoch):
        return Batch({"numbers": torch.tensor(indices)}, Work(len(indices), len(indices)))


@quick
@given(st.integers(2, 300), st.floats(0.001, 0.5))
def test_hold_out_partitions_the_samples(count, fraction):
    parts = [
        part.batch(range(len(part)), 0).tensors["numbers"]
        for part in hold_out(Numbers(count), fraction)
    ]
    assert sorted(torch.cat(parts).tolist()) == list(range(count))
    assert len(parts[1]) == max(1, round(count * fraction))


def test_a_rank_with_too_few_samples_pads_with_weightless_batches():
    batches = micro_batches(Numbers(9), [5, 6, 7], size=2, count=3)
    assert [batch.tensors["numbers"].tolist() for batch in batches] == [[5, 6], [7], [0, 1]]
    assert total_work(batches)[:2] == (3, 3)


def test_prefetch_is_concurrent_and_ordered():
    together = threading.Barrier(3, timeout=10)

    def make(number):
        together.wait()
        return 1 / (number - 7)

    made = prefetch(make, range(9), workers=3)
    assert list(itertools.islice(made, 7)) == [1 / (n - 7) for n in range(7)]
    with pytest.raises(ZeroDivisionError):  # at its own step, and no sooner
        next(made)


def test_spans():
    budget = Budget(Span(steps=25, epochs=2, time="1h30m"), steps_per_epoch=10)
    assert (budget.total, budget.last_step) == (Length(20, 5400), 20)
    assert budget.length(Interval(fraction=0.1, time="1m")) == Length(2, 60)
    assert Budget(Span(time="1s"), 10).length(Interval(fraction=0.5)) == Length(math.inf, 0.5)


def rates(schedule, stop=None, positions=None):
    budget = Budget(Stop.model_validate(stop or {"steps": 10}), steps_per_epoch=4)
    rate = LRSchedule(
        Schedule.model_validate(schedule), Optimizer(lr=1.0, betas=[0.95, 0.999]), budget
    )
    return [rate.at(at) for at in positions or [Position(step) for step in range(1, 11)]]


WARM = {"warmup": {"steps": 2}}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({}, [1] * 10),
        ({"warmup": {"fraction": 0.4}}, [0.25, 0.5, 0.75] + [1] * 7),
        ({"warmup": {"epochs": 1}, "warmupCurve": "quadratic"}, [1 / 16, 4 / 16, 9 / 16] + [1] * 7),
        (
            {"warmup": {"steps": 4}, "warmupCurve": "logarithmic"},
            [0, 0.5, math.log(3, 4)] + [1] * 7,
        ),
        ({**WARM, "startLr": 0.2}, [0.6] + [1] * 9),
        ({**WARM, "name": "linear"}, [0.5] + [n / 8 for n in range(8, -1, -1)]),
        ({"name": "linear", "horizon": {"steps": 20}}, [1 - n / 20 for n in range(1, 11)]),
        ({"name": "linear", "horizon": {"steps": 2}, "minLr": 0.2}, [0.6] + [0.2] * 9),
        ({"name": "linear", "warmup": {"steps": 20}}, [n / 20 for n in range(1, 11)]),
        (
            {**WARM, "name": "cosine"},
            [0.5] + [(1 + math.cos(math.pi * n / 8)) / 2 for n in range(9)],
        ),
        ({**WARM, "name": "exponential", "rate": 0.5}, [0.5] + [0.5 ** (n / 4) for n in range(9)]),
        ({"name": "step", "rate": 0.5, "minLr": 0.3}, [1] * 4 + [0.5] * 4 + [0.3] * 2),
    ],
)
def test_schedules_by_step(schedule, expected):
    assert [rate.lr for rate in rates(schedule)] == pytest.approx(expected)


def test_a_schedule_by_time_works_on_a_budget_of_minutes():
    positions = [Position(1, seconds) for seconds in (0, 6, 12, 66, 120, 121)]
    found = rates({"name": "linear", "warmup": {"fraction": 0.1}}, {"time": "2m"}, positions)
    assert [rate.lr for rate in found] == pytest.approx([0, 0.5, 1, 0.5, 0, 0])


@pytest.mark.parametrize(
    "schedule",
    [
        {"name": "oneCycle"},
        {"name": "linear", "warmup": {"steps": 3}},
        {"name": "cosine", "warmup": {"fraction": 0.3}, "warmupCurve": "logarithmic"},
        {"name": "linear", "warmup": {"fraction": 0.2}, "horizon": {"steps": 5}},
        {"name": "exponential", "warmup": {"fraction": 0.2}},
        {"name": "exponential", "warmup": {"steps": 2}, "every": {"fraction": 0.2}},
        {"name": "step", "every": {"fraction": 0.3}},
        {"name": "wsd", "warmup": {"fraction": 0.2}, "decay": {"fraction": 0.4}},
        {"name": "wsd", "decay": {"steps": 3}},
    ],
)
def test_a_schedule_by_tokens_is_that_of_as_many_steps(schedule):
    positions = [Position(step, tokens=step * 10**12) for step in range(1, 11)]
    found = rates(schedule, {"tokens": 10**13}, positions)
    assert [rate.lr for rate in found] == pytest.approx([rate.lr for rate in rates(schedule)])


@quick
@given(st.lists(st.integers(1, 1000), min_size=2, max_size=30), st.integers(0, 999))
def test_the_step_that_reaches_the_tokens_is_the_last(counts, short):
    totals = list(itertools.accumulate(counts))
    stop = {"tokens": totals[-1] - short % counts[-1]}
    budget = Budget(Stop.model_validate(stop), steps_per_epoch=4)
    *earlier, last = [Position(step, tokens=total) for step, total in enumerate(totals, 1)]
    assert all(budget.total.progress(at) < 1 <= budget.total.progress(last) for at in earlier)
    assert all(budget.expected_last_step(at) > at.step for at in earlier)
    assert budget.expected_last_step(last) == last.step
    found = rates({"name": "linear"}, stop, [*earlier, last])
    assert [rate.lr > 0 for rate in found] == [True] * len(earlier) + [False]


@pytest.mark.parametrize(
    ("epochs", "per_epoch", "steps"),
    [(0.5, 9, 5), (2.5, 10, 25), (1.1, 50, 55), (0.07, 100, 7), (1e-9, 3, 1), (3, 7, 21)],
)
def test_epochs_are_rounded_up_to_a_step(epochs, per_epoch, steps):
    budget = Budget(Stop(epochs=epochs), per_epoch)
    assert budget.last_step == budget.length(Interval(epochs=epochs)).steps == steps
    assert json.dumps(Stop(epochs=epochs).as_json()) == json.dumps({"epochs": epochs})


def test_one_cycle_matches_pytorch():
    """PyTorch puts the lowest rate on a step of its own, so its run is one step longer."""
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    reference = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.0, total_steps=11, pct_start=3 / 11
    )
    for ours in rates({"name": "oneCycle", "peakMomentum": 0.85}):
        optimizer.step()
        reference.step()
        group = optimizer.param_groups[0]
        assert (ours.lr, ours.momentum) == pytest.approx((group["lr"], group["betas"][0]))


def test_parameter_groups_have_separate_lr_and_weight_decay():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2), torch.nn.Linear(2, 2))
    optimizer = build_optimizer(model, Optimizer(lrScales=[{"match": "2.*", "scale": 10}]))
    set_rates(optimizer, rates({})[0])
    found = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert [found[p] for p in model.parameters()] == [(1, 0.01), *[(1, 0)] * 3, (10, 0.01), (10, 0)]
    with pytest.raises(JobError, match=r"lrScales\[0\]\.match: no trained weight"):
        build_optimizer(model, Optimizer(lrScales=[{"match": "head*", "scale": 10}]))


def test_the_loss_scale_falls_on_overflows_and_grows_after_a_window():
    config, scaler, scales = LossScale(window=2, minimum=2), LossScaler(8), []
    for overflowed in "xxxx..x..":
        scaler.update(overflowed == "x", config)
        scales.append((scaler.scale, scaler.overflows_at_floor))
    assert scales == [(8, 0), (4, 0), (2, 0), (2, 1), (2, 1), (4, 0), (4, 0), (4, 0), (8, 0)]


@st.composite
def layouts(draw):
    """Shardings of a 4 by 6 tensor: blocks of it, each split into flat ranges."""
    dim, ways = draw(st.integers(0, 1)), draw(st.integers(1, 2))
    size, parts = (4, 6)[dim] // ways, []
    for block in [Block(dim, n * size, size) for n in range(ways)] if ways > 1 else [None]:
        cuts = sorted({0, 24 // ways, *draw(st.lists(st.integers(1, 11), max_size=3))})
        parts += [(block, start, end) for start, end in itertools.pairwise(cuts)]
    return parts


def shards_of(full, layout):
    for block, start, end in layout:
        values = (full.narrow(*block) if block else full).flatten()[start:end].clone()
        yield TensorShard("w", WEIGHT, values, (4, 6), block, start)


@quick
@given(layouts(), layouts())
def test_what_one_layout_saves_any_other_loads(tmp_path_factory, saving, loading):
    folder = FolderStorage(tmp_path_factory.mktemp("shards"))
    full = torch.arange(24.0).view(4, 6)
    for rank, shard in enumerate(shards_of(full, saving)):
        small = itertools.repeat(torch.empty(16, dtype=torch.uint8))  # so that shards span files
        write_files(pack([shard], small), folder, rank)
    assert torch.equal(ShardReader(folder)["w"], full)
    pairs = zip(shards_of(-full, loading), shards_of(full, loading), strict=True)
    for shard, expected in pairs:
        ShardReader(folder).fill(shard)
        assert torch.equal(shard.values, expected.values)

    next(folder.path.iterdir()).unlink()
    with pytest.raises(KeyError):
        ShardReader(folder)["w"]


def train_config(**changes):
    return Train.model_validate(example("tiny-gpt.yaml")["spec"]["train"] | changes)


def test_a_run_directory_accepts_only_the_same_run(tmp_path):
    folder = RunDirectory(FolderStorage(tmp_path))
    data = {"gpt.data.path": "digest"}
    folder.claim(train_config(seed=9), data, {})
    folder.claim(train_config(), data, {})  # it has not taken a step, so there is nothing to lose
    (tmp_path / "metrics.jsonl").write_text("{}\n")
    folder.check_settings(train_config(stop={"time": "1h"}, microBatchSize=2, seed=0))
    folder.claim(train_config(), data, {})
    with pytest.raises(JobError, match=r"train\.globalBatchSize was 16 and is now 8"):
        folder.check_settings(train_config(globalBatchSize=8))
    with pytest.raises(JobError, match=r"the contents of train\.gpt\.data\.path differ"):
        folder.claim(train_config(), {"gpt.data.path": "other"}, {})
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / "run.json").write_text('{"of": "another tool"}')
    with pytest.raises(JobError, match="holds files of another program"):
        folder.check_settings(train_config())


def test_a_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"formatVersion": 2}))
    with pytest.raises(JobError, match="has format 2"):
        formats.read(tmp_path / "run.json")


@pytest.mark.parametrize(("resumed", "kept"), [(0, 0), (1, 1), (5, 2)])
def test_history_drops_steps_past_the_checkpoint(tmp_path, resumed, kept):
    lines = ['{"step": 1}\n', '{"step": 2}\n', '{"step": 3, "lo']
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    History(FolderStorage(tmp_path), resumed)
    assert (tmp_path / "metrics.jsonl").read_text() == "".join(lines[:kept])


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100-SXM4-80GB", "bf16", 312),
        ("NVIDIA L40S", "fp16", 362),
        ("NVIDIA A100-SXM4-80GB", "fp32", None),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16", None),
        ("NVIDIA A10G", "bf16", 70),
        ("NVIDIA A10", "bf16", 125),
        ("NVIDIA GB200", "bf16", 2500),
        ("NVIDIA B200", "bf16", 2250),
        ("NVIDIA GH200 480GB", "bf16", 989),
        ("NVIDIA H200", "bf16", 989),
        ("NVIDIA H200 NVL", "bf16", 835),
        ("Tesla T4", "fp16", 65),
        ("NVIDIA T400", "fp16", None),
        ("cpu", "bf16", None),
    ],
)
def test_peak_flops_are_known_or_none(name, precision, tflops):
    assert peak_flops(name, precision) == (tflops and tflops * 1e12)


def test_rank_env_parses_the_agents_variables():
    variables = {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "DSJOB_ATTEMPT": "3",
        "DSJOB_FIRST_WORLD_SIZE": "12",
        "DSJOB_GENERATION": "2",
        "DSJOB_GPUS": "6",
        "DSJOB_GRACE_SECONDS": "90",
        "DSJOB_JOB_ID": "job",
        "DSJOB_OUTPUT_DIR": "/storage/run",
        "DSJOB_OUTPUT_SHARED": "0",
        "DSJOB_STORAGE_DIR": "/storage",
    }
    env = RankEnv.from_environ(variables)
    assert (env.rank, env.world_size, env.local_rank, env.local_world_size) == (5, 8, 1, 4)
    assert (env.job_id, env.generation, env.attempt, env.first_world_size) == ("job", 2, 3, 12)
    assert (env.gpus, env.grace_seconds, env.shares_output) == (6, 90, False)
    assert (str(env.storage_dir), str(env.output_dir)) == ("/storage", "/storage/run")
    assert env.deepspeed_config is None


def test_folder_storage_writes_lists_and_removes(tmp_path):
    root = FolderStorage(tmp_path)
    child = root.child("child")
    with pytest.raises(FileNotFoundError):  # fencing relies on this
        formats.save(child, "manifest.json", {})
    child.make_folder()
    child.update("a", lambda stored: stored or b"first")
    child.update("a", lambda stored: stored or b"second")
    child.overwrite("a", b"FI")
    assert (child.read("a"), child.size("a")) == (b"FIrst", 5)
    child.write("b", b"")
    assert root.list("*/*") == ["child/a", "child/b"]
    child.remove("a")
    child.remove("a")
    assert child.list("*") == ["b"]
    child.remove_all()
    assert not child.exists()
    assert child.list("*") == []


def test_every_engine_is_registered():
    assert set(ENGINES) == set(typing.get_args(Train.model_fields["engine"].annotation))


def test_what_the_operator_imports_loads_neither_torch_nor_numpy():
    code = """
import sys
import deepspeed_trainer.checkpoint.formats, deepspeed_trainer.engines.conflicts
assert not {"torch", "numpy"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)
