"""Merging `spec.deepspeed` into `spec.train`, and settings that conflict."""

import json

import pytest
from pydantic import ValidationError

from deepspeed_operator.api.spec import Spec
from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_trainer.config.base import format_errors
from deepspeed_trainer.config.deepspeed.translation import translate
from deepspeed_trainer.config.train import Train
from tests.train_jobs import GPT

BARE = {"gpt": GPT["gpt"], "stop": {"steps": 5}}
MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
AUTO = {"fp16": {"enabled": "auto"}}


def adam(kind="AdamW", **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("config", "train", "expected"),
    [
        ({"train_batch_size": 1e3}, {}, {"globalBatchSize": 1000, "precision": "fp32"}),
        ({MICRO_BATCH: 3}, {}, {"globalBatchSize": 12, "microBatchSize": 3}),
        (
            {MICRO_BATCH: 3, ACCUMULATION: 2, "train_batch_size": "auto"},
            {},
            {"globalBatchSize": 24},
        ),
        ({MICRO_BATCH: "auto", ACCUMULATION: 2}, {"globalBatchSize": 64}, {"microBatchSize": 8}),
        ({MICRO_BATCH: 4, ACCUMULATION: "auto"}, {"globalBatchSize": 64}, {"globalBatchSize": 64}),
        (AUTO, {}, {"precision": "auto"}),
        (AUTO, {"precision": "fp16"}, {"precision": "fp16"}),
        ({"bf16": {"enabled": True}}, {"precision": "auto"}, {"precision": "bf16"}),
        ({"fp16": {"loss_scale": 128}}, {}, {"lossScale": {"initial": 128, "dynamic": False}}),
        ({"fp16": {"loss_scale": 0, "initial_scale_power": 4}}, {}, {"lossScale": {"initial": 16}}),
        (adam("Adam"), {}, {"optimizer": {"name": "adamw", "weightDecay": 0, "lr": 1e-3}}),
        (adam("Adam", adam_w_mode=False), {}, {"optimizer": {"name": "adam"}}),
        (
            adam(lr="auto", weight_decay="auto"),
            {},
            {"optimizer": {"lr": 3e-4, "weightDecay": 0.01}},
        ),
        (adam(lr=0.5), {"optimizer": {"lr": 0.5}}, {"optimizer": {"lr": 0.5}}),
        (adam("Lamb", max_coeff=0.3), {}, {"optimizer": {"name": "lamb", "maxTrust": 0.3}}),
        (
            scheduler("WarmupDecayLR", warmup_num_steps=7, warmup_max_lr=0.5, total_num_steps=90),
            {},
            {
                "optimizer": {"lr": 0.5},
                "schedule": {
                    "name": "linear",
                    "warmup": {"steps": 7},
                    "warmupCurve": "logarithmic",
                    "horizon": {"steps": 90},
                },
            },
        ),
        (
            scheduler("WarmupCosineLR", cos_min_ratio=0.5, warmup_type="linear") | adam(lr=0.5),
            {"schedule": {"warmup": {"time": "1m"}}},
            {"schedule": {"name": "cosine", "minLr": 0.25, "warmup": {"time": "1m"}}},
        ),
        ({"zero_optimization": {"cpu_offload": True}}, {}, {"offload": {"optimizer": "cpu"}}),
    ],
)
def test_values_move_into_train(config, train, expected):
    found = translate(Train.model_validate(BARE | train), config, ranks=4).train.as_json()
    assert merge(found, expected) == found


def test_other_keys_are_passed_through_or_reported_as_unused():
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto"}
    config = {"zero_optimization": zero, "sparse_attention": {"a": 1}, "steps_per_print": 5}
    translation = translate(Train.model_validate(BARE), config, ranks=4)
    assert translation.passthrough == {"zero_optimization": {"overlap_comm": True}}
    assert (translation.unused, translation.train.zero_stage) == (["sparse_attention"], 3)


@pytest.mark.parametrize(
    ("config", "train", "message"),
    [
        (
            adam(lr=0.5),
            {"optimizer": {"lr": 0.1}},
            "optimizer.params.lr asks for 0.5, but spec.train.optimizer.lr is 0.1",
        ),
        (
            {"bf16": {"enabled": False}},
            {"precision": "bf16"},
            "bf16.enabled asks for no bf16, but spec.train.precision",
        ),
        (
            {"bf16": {"enabled": True}, "fp16": {"enabled": True}},
            {},
            "bf16.enabled asks for bf16, but fp16.enabled is fp16",
        ),
        (
            {ACCUMULATION: 1},
            {"globalBatchSize": 64, "microBatchSize": 4},
            "spec.train.microBatchSize at 4, makes 4",
        ),
        (
            scheduler("WarmupLR"),
            {"schedule": {"name": "cosine"}},
            "scheduler.type asks for constant, but spec.train.schedule.name",
        ),
        (scheduler("LRRangeTest"), {}, "scheduler.type: train does not support LRRangeTest"),
        (adam("OneBitAdam"), {}, "optimizer.type: train does not support OneBitAdam"),
        (adam(lr="fast"), {}, "optimizer.params.lr: Input should be a valid number"),
        (adam(amsgrad=True), {}, "optimizer.params.amsgrad is not supported"),
        ({"zero_optimisation": {"stage": 3}}, {}, "did you mean zero_optimization?"),
        ({"zero_optimization": 3}, {}, "zero_optimization must be an object"),
        (
            {"zero_optimization": {"offload_optimizer": {"ratio": 0.5}}},
            {},
            "offload_optimizer.ratio is not",
        ),
        (
            {"data_types": {"grad_accum_dtype": "fp32"}},
            {"parallel": {"zero": 1}},
            "needs ZeRO stage 2",
        ),
        ({"fp16": True}, {}, "fp16 is not supported"),
        ({ACCUMULATION: 0}, {}, "must be a positive integer"),
        ({ACCUMULATION: 1}, {"engine": "torch"}, "can't be used with train.engine: torch"),
        (
            adam("Lamb") | {"zero_optimization": {"stage": 1}},
            {},
            "train.parallel.zero: can't be used with lamb",
        ),
        (
            None,
            {"engine": "torch", "offload": {"optimizer": "cpu"}},
            "train.offload: can't be used with the torch engine",
        ),
        (
            None,
            {"offload": {"parameters": "cpu"}, "parallel": {"zero": 2}},
            "train.offload: needs ZeRO stage 3",
        ),
        (None, {"offload": {"optimizer": "nvme"}}, "train.offload.path: is required"),
        (
            None,
            {"parallel": {"tensor": 3}},
            "train.parallel.tensor: must divide the job's 4 rank(s)",
        ),
        (None, {"parallel": {"tensor": 4}}, "must divide the model's 2 heads"),
        (None, {"schedule": {"minLr": 1}}, "train.schedule.minLr: must not be above"),
        (None, {"logging": {"histograms": {"steps": 1}}}, "needs logging.tensorboard"),
    ],
)
def test_a_conflict_names_both_settings(config, train, message):
    text = config and json.dumps(config)
    with pytest.raises(ValidationError) as raised:
        Spec.model_validate({"workers": 4, "train": BARE | train, "deepspeedText": text})
    assert message in format_errors(raised.value, Spec, "spec")[0]
