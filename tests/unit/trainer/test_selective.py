"""Selective activation checkpointing: the same gradients, and no costly operator run twice."""

import pytest
import torch
from torch import nn
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines import selective
from deepspeed_trainer.engines.compilation import compile_blocks
from deepspeed_trainer.engines.conflicts import conflicts
from deepspeed_trainer.engines.passes import checkpoint_activations
from tests.helpers import slow_except
from tests.train_jobs import gpt
from tests.training import counted_flops, initial_model, open_workload

SIZES = {"layers": 2, "hidden": 32, "heads": 2}
TEXT = {"synthetic": {"vocabulary": 256}, "sequenceLength": 16}
IMAGES = {"synthetic": {"samples": 4}, "size": [32, 32]}
WORKLOADS = {
    "gpt": ("gpt", {"model": SIZES, "data": TEXT}),
    "lora": ("gpt", {"model": SIZES, "data": TEXT, "lora": {"rank": 4, "dropout": 0.3}}),
    "bert": ("bert", {"model": SIZES | {"dropout": 0.3}, "data": TEXT}),
    "vit": ("vit", {"model": SIZES | {"dropout": 0.3}, "data": IMAGES}),
    "mit": ("vit", {"model": {"mit": "b0", "dropout": 0.3}, "data": IMAGES}),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def gradients(model, loss):
    torch.manual_seed(1)
    loss(model.train()).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("name", slow_except(["lora", "bert", "vit"], WORKLOADS))
def test_the_gradients_are_equal_and_the_flops_are_those_without_checkpointing(name, tmp_path):
    workload = open_workload(*WORKLOADS[name], tmp_path)
    batch = workload.training_samples().batch([0, 1], 0)
    found = {}
    for policy in ("none", "selective"):
        model = initial_model(workload)
        for key, parameter in model.named_parameters():
            parameter.data += 0.01 * ("lora_B" in key)
        checkpoint_activations(model, policy)
        found[policy] = gradients(model, lambda model: workload.summed_loss(model, batch.tensors))
    torch.testing.assert_close(found["selective"], found["none"], atol=0, rtol=0)
    none, kept, full = (counted_flops(workload, batch, p) for p in ("none", "selective", "full"))
    # In a model this small, the adapter's products are a visible share.
    assert kept == none or (name == "lora" and kept - none < 0.2 * (full - none))
    assert full > 1.05 * none


@torch.library.custom_op(
    "tests::attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
def attention_with_dropout(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Draws its mask inside the operator, as the fused kernels of a GPU do."""
    mask = torch.rand_like(values)
    return values * mask, mask


attention_with_dropout.register_autograd(
    lambda ctx, gradient, _: gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


class Block(nn.Linear):
    def __init__(self, function):
        super().__init__(8, 8)
        self.function = function
        self.cache = {}

    def forward(self, x):
        return self.function(self, x).sin()


def adds_in_place(block, x):
    """As ZeRO-3's linear layer does. No version counter shows that the product changed."""
    return (x @ block.weight).add_(block.bias)


def draws(block, x):
    return nn.functional.dropout(attention_with_dropout(x @ block.weight + block.bias)[0])


def fills_a_cache(block, x):
    if not block.cache:
        block.cache["table"] = torch.ones(6, 4) @ torch.ones(4, 8)
    return x @ block.weight + block.bias + block.cache["table"].view_as(x)


@pytest.mark.parametrize("function", [adds_in_place, draws, fills_a_cache])
def test_blocks_that_are_hard_to_replay_get_the_same_gradients(function):
    found = []
    for policy in ("none", "selective"):
        torch.manual_seed(0)
        model = nn.Sequential(Block(function), Block(function))
        checkpoint_activations(model, policy)
        found.append(gradients(model, lambda model: model(torch.randn(2, 3, 8)).sum()))
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_variable_length_attention_runs_once():
    def attend(block, x):
        heads = (x @ block.weight).view(6, 1, 8)
        bounds = torch.tensor([0, 2, 6], dtype=torch.int32, device=x.device)
        return varlen.varlen_attn(heads, heads, heads, bounds, bounds, 4, 4)

    for policy, count in (("full", 2), ("selective", 1)):
        with torch.device("meta"), Calls() as calls:
            checkpoint_activations(model := nn.Sequential(Block(attend)), policy)
            model(torch.empty(6, 8)).sum().backward()
        assert calls.names.count("torch_attn::_varlen_attn") == count


@pytest.mark.parametrize(
    ("inner", "outer", "is_kept"), [(16, 4096, False), (4096, 16, True), (512, 32768, True)]
)
def test_only_a_low_rank_product_is_recomputed(inner, outer, is_kept):
    factors = torch.empty(1, inner, device="meta"), torch.empty(inner, outer, device="meta")
    assert selective.is_kept(torch.ops.aten.mm.default, factors) == is_kept


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "vit"])
def test_compiled_blocks_recompute_no_product(name, tmp_path):
    kind, options = WORKLOADS[name]
    workload = open_workload(kind, options | {"model": SIZES}, tmp_path)
    tensors = workload.training_samples().batch([0, 1], 0).tensors
    found, products = {}, {}
    for policy in ("none", "selective", "full"):
        torch.compiler.reset()
        checkpoint_activations(model := initial_model(workload), policy)
        compile_blocks(model)
        found[policy] = gradients(model, lambda model: workload.summed_loss(model, tensors))
        model.zero_grad()
        with torch.profiler.profile() as profile:
            workload.summed_loss(model, tensors).backward()
        names = [event.name for event in profile.events()]
        assert any("CompiledFunction" in name for name in names)
        products[policy] = names.count("aten::mm") + names.count("aten::addmm")
    torch.testing.assert_close(found["selective"], found["none"], atol=1e-4, rtol=1e-4)
    assert products["none"] == products["selective"] < products["full"]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({}, "needs activationCheckpointing: true"),
        ({"activationCheckpointing": True, "engine": "chunked"}, "the chunked engine"),
        ({"activationCheckpointing": True, "gpt": {"mlpTiles": 2}}, "gpt.mlpTiles"),
    ],
)
def test_it_is_refused_where_it_would_have_no_use(changes, problem):
    train = Train.model_validate(gpt(activationCheckpointingPolicy="selective", **changes))
    ((field, message),) = conflicts(train, 1)
    assert field == "activationCheckpointingPolicy"
    assert problem in message
