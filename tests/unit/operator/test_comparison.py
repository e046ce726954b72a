"""What `dsjob check` counts as a disagreement."""

import copy
import dataclasses
import math

import pytest
import torch
import transformers

from deepspeed_operator.cli.comparison import CheckRun, disagreements
from deepspeed_trainer.tools.check import without_dropout

FP32 = CheckRun("torch", "fp32", [5.0, 4.0], 5.0, {"a": 3.0, "b": 4.0, "idle": 1e-9})
AUTOCAST = dataclasses.replace(FP32, precision="bf16", losses=[5.0, 4.02])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"losses": [5.0001, 4.0]}, None),
        ({"losses": [5.0, 4.002]}, "loss 2"),
        ({"losses": [5.0, 4.08], "precision": "bf16"}, None),  # autocast is off too
        ({"losses": [5.08, 4.0], "precision": "bf16"}, "loss 1"),
        ({"losses": [5.02, 4.0], "precision": "fp16"}, "loss 1"),
        ({"losses": [5.0, math.nan], "precision": "fp16"}, "loss 2"),
        ({"norm": 10.0}, "gradient 1"),
        ({"norms": {"a": 3.0, "b": 4.0, "idle": 1e-7}}, None),
        ({"norms": {"a": 3.0, "b": 4.1}}, "gradient of b has the norm 4.1, and 4 in fp32"),
        ({"norms": {"b": 4.0}}, "gradient of a has the norm 0"),
    ],
)
def test_the_tolerance_suits_the_precision(changes, expected):
    found = list(disagreements(FP32, AUTOCAST, dataclasses.replace(FP32, **changes)))
    assert [expected in problem for problem in found] == ([True] if expected else [])


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9),
        transformers.BertConfig(num_hidden_layers=1, hidden_size=12, vocab_size=9),
        transformers.OPTConfig(num_hidden_layers=3, hidden_size=12, vocab_size=9, layerdrop=0.5),
    ],
    ids=lambda config: config.model_type,
)
def test_a_check_turns_every_dropout_off(config):
    model = transformers.AutoModel.from_config(copy.deepcopy(config)).train()

    def is_steady():
        first, *others = (model(torch.arange(9)[None]).last_hidden_state for _ in range(4))
        return all(first.equal(other) for other in others)

    assert not is_steady()
    without_dropout(model)
    assert is_steady()
