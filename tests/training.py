"""Workloads opened in the test's process, and plain PyTorch loops to compare the trainer with."""

import functools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from deepspeed_trainer.checkpoint.reader import ShardReader
from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.engines.passes import checkpoint_activations
from deepspeed_trainer.engines.replicas import init_buffers
from deepspeed_trainer.registry import make_workload
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.tools.predict import predict
from tests.train_jobs import BATCH, GPT, LENGTH, RATE, TEXT, close_to

torch.set_num_threads(1)  # beside a busy cluster, more threads would only spin while they wait

GPUS = min(torch.cuda.device_count(), 2)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="no GPU"))]


def open_workload(name, options, storage, cache="cache", **context):
    config = Train.model_validate({name: options, "stop": {"steps": 1}})
    workload = make_workload(
        config, Context(seed=0, storage=storage, cache=storage / cache, **context)
    )
    workload.prepare()
    workload.open()
    return workload


open_gpt = functools.partial(open_workload, "gpt")


def counted_flops(workload, batch, policy=None):
    """Count a batch's FLOPs with PyTorch, on the meta device: a CPU hides attention and LSTMs."""
    with torch.device("meta"):
        model = workload.build_model()
    checkpoint_activations(model, policy or ("full" if workload.context.recomputes else "none"))
    # transformers would read the position IDs' values to detect packed samples.
    unpacked = mock.patch(
        "transformers.masking_utils.find_packed_sequence_indices", return_value=None
    )
    with unpacked, FlopCounterMode(display=False) as counter:
        tensors = {name: tensor.to("meta") for name, tensor in batch.tensors.items()}
        workload.summed_loss(model.train(), tensors).backward()
    return counter.get_total_flops()


def predictions(model, given, **options):
    return list(predict(Request(model=str(model), input=str(given), **options)))


def initial_model(workload):
    """Build the model with its initial weights."""
    model = workload.build_model()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(workload.initial_weight(name, parameter.shape))
    init_buffers(model, workload.initial_weight)
    return model


def mean_loss(model, texts):
    """Return the mean loss per token, one text at a time so that no padding is involved."""
    rows = [torch.tensor(list(text.encode())) for text in texts]
    sums = [
        torch.nn.functional.cross_entropy(
            model(r[None, :-1]).logits[0].float(), r[1:], reduction="sum"
        )
        for r in rows
    ]
    return sum(sums) / sum(len(row) - 1 for row in rows)


def windows(text):
    return [text[start : start + LENGTH + 1] for start in range(0, len(text) - 1, LENGTH)]


def plain_pytorch(storage, steps, optimizer=torch.optim.AdamW, dtype=torch.float32):
    """Train the tiny GPT. Only the initial weights and the sample order come from the trainer."""
    model = initial_model(open_gpt(GPT["gpt"], storage))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = optimizer(groups, lr=RATE)
    samples = windows(TEXT)
    order = SampleOrder(len(samples), BATCH, seed=0)
    losses, norms = [], []
    for step in range(1, steps + 1):
        loss = mean_loss(model, [samples[index] for index in order.share(step)])
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        losses.append(loss.item())
    return Reference(losses, norms, model)


def on_one_rank(train, storage):
    """Train any workload with no engine, in one batch per step."""
    config = Train.model_validate(train)
    workload = open_workload(config.workload_name, train[config.workload_name], storage)
    model, samples = initial_model(workload), workload.training_samples()
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim > 1]}]
    groups += [{"params": [p for p in trained if p.ndim == 1], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, config.optimizer.lr, eps=config.optimizer.eps)
    order = SampleOrder(len(samples), config.global_batch_size, 0, shard_sizes=samples.stretches())
    losses, norms = [], []
    for step in range(1, config.stop.steps + 1):
        batch = samples.batch(order.share(step), order.epoch(step))
        loss = workload.summed_loss(model, batch.tensors) / batch.work.weight
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        losses.append(loss.item())
    names = {p: name for name, p in model.named_parameters()}
    exp_avgs = {names[p]: state["exp_avg"] for p, state in optimizer.state.items()}
    return Reference(losses, norms, model, exp_avgs)


def assert_like_one_rank(files, reference):
    """Compare losses, norms and Adam's first moment, a weighted sum of every step's gradient."""
    assert files.each("loss") == close_to(reference.losses, 1e-5)
    assert files.each("gradientNorm") == pytest.approx(reference.norms, rel=1e-4)
    saved = ShardReader(FolderStorage(files.checkpoints[-1]))
    assert set(saved) == set(reference.exp_avgs)
    for name, expected in reference.exp_avgs.items():
        error = (saved.full_tensor(name, "exp_avg") - expected).abs().max()
        assert error < min(1e-6, 1e-3 * expected.abs().max() + 1e-9), (
            name
        )  # relative, for small tensors


@dataclass
class Reference:
    """The results of a plain PyTorch run."""

    losses: list
    norms: list
    model: torch.nn.Module
    exp_avgs: dict | None = None
