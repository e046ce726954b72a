"""Merging `spec.deepspeed` into `spec.train`, and settings that conflict."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from deepspeed_operator.api.spec import Spec
from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_trainer.config.base import format_errors
from deepspeed_trainer.config.deepspeed import schema
from deepspeed_trainer.config.deepspeed.translation import translate
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.deepspeed.schema import as_json
from tests.train_jobs import GPT

BARE = {"gpt": GPT["gpt"], "stop": {"steps": 5}}
MICRO_BATCH, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
AUTO = {"fp16": {"enabled": "auto"}}
WEIGHTS, STATES = "bf16_master_weights_and_grads", "bf16_optimizer_states"
BF16_STATE = {"bf16": {"enabled": "auto", WEIGHTS: True, STATES: True}}


def zero(**settings):
    return {"zero_optimization": settings}


def nested(key, value):
    return functools.reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)


def translated(config):
    return translate(Train.model_validate(BARE), config, ranks=4)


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
        (zero(cpu_offload_param=True), {}, {"offload": {"parameters": "cpu"}}),
        ({"zero_optimization": True}, {}, {"parallel": {"zero": 1}}),
        (BF16_STATE, {}, {"precision": "bf16", "optimizerPrecision": "bf16"}),
        ({"bfloat16": BF16_STATE["bf16"]}, {}, {"optimizerPrecision": "bf16"}),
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


def test_the_schema_is_that_of_the_installed_deepspeed():
    assert schema.FILE.read_text() == as_json(), "run `make generate`"


def assert_accepted_at_their_defaults(keys):
    parts = (nested(key, schema.DEFAULTS[schema.canonical(key)]) for key in keys)
    config = functools.reduce(merge, parts, {})
    Spec.model_validate({"workers": 4, "train": BARE, "deepspeed": config})
    assert translated(config).unused == []


def test_no_key_or_alias_is_refused_at_its_default():
    for key in (*schema.DEFAULTS, *schema.ALIASES):
        assert_accepted_at_their_defaults([key])
    assert_accepted_at_their_defaults(schema.DEFAULTS)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sets(st.sampled_from(sorted(schema.DEFAULTS)), min_size=2, max_size=60))
def test_no_keys_are_refused_together_at_their_defaults(keys):
    assert_accepted_at_their_defaults(keys)


@pytest.mark.parametrize("alias", schema.ALIASES)
def test_an_alias_is_treated_as_its_key(alias):
    def outcome(key):
        try:
            return bool(translated(nested(key, True)).passthrough)
        except ValueError as error:
            return str(error)

    assert outcome(alias) == outcome(schema.ALIASES[alias])


@pytest.mark.parametrize("key", ["_comment", "//", "# a.b", "$schema", "comment_2", "lr_note"])
@pytest.mark.parametrize("section", ["", "optimizer.params", "zero_optimization.offload_param"])
def test_a_comment_changes_nothing(key, section):
    config = adam(lr=0.5) | zero(stage=3, offload_param={"device": "cpu", "pin_memory": False})
    for text in ("why", ["two", "lines"], {"stage": 1}):
        comment = nested(section, {key: text}) if section else {key: text}
        assert translated(merge(config, comment)) == translated(config)


def test_no_key_of_deepspeeds_is_taken_for_a_comment():
    names = dict.fromkeys(name for key in schema.DEFAULTS for name in key.split("."))
    assert schema.without_comments(names) == names


@pytest.mark.parametrize(
    "config",
    [
        zero(gather_16bit_weights_on_model_save=True),
        zero(zero_quantized_weights=False, zero_quantized_gradients=False),
        {"hybrid_engine": {"enabled": False, "max_out_tokens": 2048}},
        {"tensorboard": {"enabled": False, "output_path": "logs"}},
        {"amp": {"enabled": False, "opt_level": "O1"}, "sparse_gradients": False},
        {"bf16": {"loss_scale": 0, "loss_scale_window": 500}},
    ],
)
def test_a_key_that_changes_nothing_is_dropped(config):
    assert translated(config) == translated({})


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
        ({"fp16": True}, {}, "fp16 must be an object"),
        ({"zero_optimization.stage": 3}, {}, "must be written as nested objects"),
        (zero(overlap_com=True), {}, "did you mean overlap_comm?"),
        (zero(zero_quantized_weights=True), {}, "except at its default, false"),
        (zero(zenflow={"topk_ratio": 0.1}), {}, "zero_optimization.zenflow is not supported"),
        ({"hybrid_engine": {"enabled": True}}, {}, "hybrid_engine.enabled is not supported"),
        ({"amp": {"enabled": True}}, {}, "DeepSpeed has removed it"),
        ({"fp8": {"enabled": True}}, {}, "is no key of DeepSpeed"),
        ({"bf16": {WEIGHTS: True}}, {}, f"needs bf16.{STATES}: true"),
        ({"bf16": {STATES: True}}, {}, f"needs bf16.{WEIGHTS}: true"),
        (BF16_STATE, {"precision": "fp16"}, f"{WEIGHTS} asks for bf16, but spec.train.precision"),
        (BF16_STATE | zero(stage=0), {}, f"{WEIGHTS}) needs ZeRO stage 1, 2 or 3"),
        (BF16_STATE | zero(cpu_offload=True), {}, "can't be used with offload.optimizer"),
        (BF16_STATE, {"parallel": {"pipeline": 2}}, "can't be used with parallel.pipeline"),
        (None, {"optimizerPrecision": "bf16"}, "needs precision: bf16"),
        (None, {"optimizerPrecision": "bf16", "engine": "chunked"}, "needs engine: deepspeed"),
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
