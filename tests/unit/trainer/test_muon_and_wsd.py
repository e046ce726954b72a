"""Muon against PyTorch's, the warm-up, stable, decay schedule against transformers'."""

import copy
import itertools

import pytest
import torch
import transformers
from torch import nn

from deepspeed_trainer.budget import Budget, Position
from deepspeed_trainer.config.optimizer import Optimizer
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.conflicts import conflicts
from deepspeed_trainer.engines.muon import hidden_matrices
from deepspeed_trainer.engines.optimizers import build_optimizer
from deepspeed_trainer.sizing.memory import memory
from deepspeed_trainer.sizing.tracing import longest_sample, trace
from deepspeed_trainer.training.schedule import LRSchedule
from dsjob_runtime.failures import JobError
from tests.language_models import FAMILIES, SIZES
from tests.muon import PlainMuon
from tests.train_jobs import GPT, TEXT, gpt
from tests.training import initial_model, open_gpt

MUON = Optimizer(name="muon", lr=0.02, weightDecay=0.1)


def train(**settings):
    return Train.model_validate({"custom": {"class": "a:B"}, "stop": {"steps": 20}} | settings)


def perceptron(*widths):
    layers = (nn.Linear(*pair) for pair in itertools.pairwise(widths))
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))


def step_on_noise(model, optimizer, steps=5):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        optimizer.step()


def test_muon_takes_the_steps_of_pytorch():
    ours = perceptron(3, 8, 24, 5, 2)
    theirs = copy.deepcopy(ours)
    groups = [
        {"params": [layer.weight for layer in theirs[::2]], "weight_decay": 0.1},
        {"params": [layer.bias for layer in theirs[::2]], "weight_decay": 0},
    ]
    step_on_noise(ours, build_optimizer(ours, MUON))
    step_on_noise(
        theirs, PlainMuon(groups, 0.02, {theirs[2].weight, theirs[4].weight}.__contains__)
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_each_expert_is_a_matrix_of_its_own():
    model = perceptron(2, 2, 2)
    model[2].experts = stack = nn.Parameter(torch.randn(3, 4, 6))
    stack.grad = torch.randn_like(stack)
    experts = [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    for expert, gradient in zip(experts, stack.grad, strict=True):
        expert.grad = gradient.clone()
    build_optimizer(model, MUON).step()
    torch.optim.Muon(experts, 0.02, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(stack, torch.stack(experts), atol=1e-6, rtol=0)


ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", ATTENTION | {"gate_proj", "up_proj", "down_proj"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("gpt_neox", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
        ("gpt_oss", ATTENTION | {"gate_up_proj", "down_proj"}),  # its experts' biases are 2-D
    ],
)
def test_embeddings_heads_and_norms_are_left_to_adamw(family, expected):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    hidden = hidden_matrices(model)
    for name, parameter in model.named_parameters():
        assert (parameter in hidden) == (name.removesuffix(".weight").split(".")[-1] in expected)


def test_muon_needs_a_hidden_matrix():
    with pytest.raises(JobError, match=r"none is trained\. Use adamw"):
        build_optimizer(perceptron(2, 4, 2), MUON)


@pytest.mark.slow
def test_the_estimate_has_the_size_of_muons_state(tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT)
    workload = open_gpt(GPT["gpt"], tmp_path)
    optimizer = build_optimizer(model := initial_model(workload), MUON)
    step_on_noise(model, optimizer, steps=1)
    state = sum(t.nbytes for state in optimizer.state.values() for t in state.values() if t.ndim)
    size = trace(workload, longest_sample(workload.training_samples()), torch.float32)
    config = Train.model_validate(gpt(engine="torch", optimizer={"name": "muon"}))
    assert memory(size, config, 1).optimizer == pytest.approx(state)


def rates(config, positions):
    schedule = LRSchedule(config.schedule, config.optimizer, Budget(config.stop, 4))
    return [schedule.at(position).lr for position in positions]


@pytest.mark.parametrize(
    ("curve", "theirs"), [(None, "linear"), ("cosine", "cosine"), ("sqrt", "1-sqrt")]
)
def test_wsd_matches_transformers(curve, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    reference = transformers.get_wsd_schedule(
        optimizer, 3, 8, num_training_steps=20, decay_type=theirs, min_lr_ratio=0.1
    )
    lengths = {"warmup": {"steps": 3}, "decay": {"epochs": 2}, "decayCurve": curve}
    schedule = {"name": "wsd", "startLr": 0.1, "minLr": 0.1} | lengths
    found = rates(train(optimizer={"lr": 1}, schedule=schedule), map(Position, range(1, 21)))
    assert found == pytest.approx([reference.lr_lambdas[0](step) for step in range(1, 21)])


@pytest.mark.parametrize(
    ("schedule", "stop", "expected"),
    [
        ({}, {"time": "100s"}, [1, 1, 0.5, 0, 0]),
        ({}, {"time": "100s", "steps": 1000}, [1, 1, 0.5, 0, 0]),
        ({"decay": {"time": "20s"}}, {"time": "100s"}, [1, 0.5, 0.25, 0, 0]),
        ({"decay": {"steps": 2}, "horizon": {"steps": 4}}, {"time": "1h"}, [1, 1, 0.5, 0, 0]),
        ({"decay": {"steps": 99}, "warmup": {"steps": 1}}, {"steps": 5}, [1, 0.75, 0.5, 0.25, 0]),
    ],
)
def test_wsd_decays_before_the_first_limit(schedule, stop, expected):
    config = train(optimizer={"lr": 1}, schedule={"name": "wsd"} | schedule, stop=stop)
    assert not any(conflicts(config, 1))
    positions = (Position(*pair) for pair in enumerate([50, 90, 95, 100, 101], 1))
    assert rates(config, positions) == pytest.approx(expected)


WITH_MUON = {"optimizer": {"name": "muon"}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (WITH_MUON | {"engine": "chunked"}, "muon can't be used with the chunked engine"),
        (WITH_MUON | {"parallel": {"tensor": 2}}, "muon can't be used with parallel.tensor"),
        (WITH_MUON | {"offload": {"optimizer": "cpu"}}, "muon can't be used with offload"),
        ({"schedule": {"name": "cosine", "decay": {"steps": 2}}}, "is only for wsd"),
        (
            {"schedule": {"name": "wsd", "decay": {"time": "1m"}}},
            "must give a fraction, or steps or epochs, to match stop",
        ),
    ],
)
def test_what_is_not_supported_is_a_conflict(settings, expected):
    assert [problem for _, problem in conflicts(train(**settings), ranks=2)] == [expected]
