"""LoRA: tokens that the base never learnt, the base that an adapter names, and saved adapters."""

import contextlib
import json
import shutil

import peft
import pytest
import torch
import transformers

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.weights import WeightFiles
from deepspeed_trainer.workloads.common.causal_lm import token_rows
from dsjob_runtime.failures import JobError
from tests.language_models import (
    CHAT,
    END,
    START,
    Run,
    assert_same_logits,
    load,
    read_json,
    save_model,
)
from tests.training import predictions

SLOW = pytest.mark.slow


def on_its_base(storage, adapter):
    """Load an adapter as a user would, on the base that it names."""
    with contextlib.chdir(storage):
        return peft.AutoPeftModelForCausalLM.from_pretrained(adapter)


def trained(run):
    return {name for name, p in run.model.named_parameters() if p.requires_grad}


def answer(storage, export, /, **options):
    (storage / "ask.txt").write_text(CHAT[0]["content"])
    return predictions(export, storage / "ask.txt", **options)[0]["answer"]


def save_peft_adapter(storage, family="llama", **settings):
    save_model(storage / "base", family)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 3, "lora_alpha": 5} | settings)
    model = peft.get_peft_model(load(storage / "base"), config)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "vision" not in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(storage / "adapter", save_embedding_layers=False)
    return model


def test_rows_that_are_about_zero_or_about_equal_are_untrained():
    matrix = torch.randn(9000, 64, generator=torch.Generator().manual_seed(0))
    matrix[3] *= 1e-6
    matrix[5] = matrix[8999] + 0.01 * matrix[6]
    assert token_rows.untrained(matrix.bfloat16(), [2, 3, 5, 6, 8500]) == {3, 5}


@pytest.mark.parametrize("is_tied", [False, pytest.param(True, marks=SLOW)])
def test_lora_learns_a_stop_that_the_base_never_learnt(tmp_path, is_tied):
    save_model(tmp_path / "base", untrained=0, tie_word_embeddings=is_tied, initializer_range=0.3)
    run = Run(tmp_path, lora={}, sample={"prompt": "Tide?", "temperature": 0}).train(80)
    assert "(<s>, </s>)" in run.notices["TokensTrained"]
    assert run.loss < 0.1
    assert answer(tmp_path, run.export()) == "Low"

    export = run.export(adapter_only=True)
    assert not WeightFiles(export)
    assert answer(tmp_path, export) == run.workload.conclude(export)["sample"] == "Low"
    with contextlib.chdir(tmp_path):
        assert_same_logits(load(export), run.model)
    moved = shutil.move(export, tmp_path.with_name(f"{tmp_path.name}-moved"))
    assert answer(tmp_path, moved, storage=str(tmp_path)) == "Low"
    with pytest.raises(JobError, match=r"adapter for base, which was not found.*--storage"):
        answer(tmp_path, moved)


def test_only_untrained_tokens_of_a_new_run_are_added_to_the_adapter(tmp_path):
    save_model(tmp_path / "base")
    plain = Run(tmp_path, lora={})
    assert not plain.notices
    assert all(".lora_" in name for name in trained(plain))

    save_model(tmp_path / "base", untrained=0)
    released = Run(tmp_path, lora={}, context={"run_version": 1})
    assert trained(released) == trained(plain)
    assert "(<s>, </s>)" in released.notices["TokensUntrained"]
    assert "TokensTrained" in Run(tmp_path, lora={}, context={"needs_weights": False}).notices
    for file in (tmp_path / "base").glob("model*"):
        file.unlink()
    assert not Run(tmp_path, lora={}, context={"needs_weights": False}).notices


@pytest.mark.parametrize(
    ("family", "rows", "lora"),
    [
        ("phi", 260, {}),
        ("llama", 264, {}),
        pytest.param("llama", 260, None, marks=SLOW),
        pytest.param("gemma3", 260, {}, marks=SLOW),
        pytest.param("qwen3_5", 260, {}, marks=SLOW),
    ],
)
def test_special_tokens_take_spare_rows_or_grow_the_embedding(tmp_path, family, rows, lora):
    save_model(tmp_path / "base", family, vocab_size=rows)
    messages = [CHAT[0], {"role": "assistant", "content": "<low>"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    run = Run(tmp_path, lora=lora, specialTokens=["<low>", "<high>"])
    before = load(tmp_path / "base").get_output_embeddings().weight
    initial = run.model.get_output_embeddings().weight.clone()
    torch.testing.assert_close(initial[260], before[260] if rows > 260 else before.mean(dim=0))

    export = run.train().export()
    tokenizer, merged = transformers.AutoTokenizer.from_pretrained(export), load(export)
    tokens = tokenizer("a<low><high>", return_tensors="pt")["input_ids"]
    assert tokens.tolist() == [[97, 260, 261]]
    assert len(merged.get_input_embeddings().weight) == max(rows, 262)
    assert not torch.equal(merged.get_output_embeddings().weight[260], initial[260])
    assert_same_logits(merged, run.model, tokens)
    if lora is not None:
        adapted = on_its_base(tmp_path, export / "adapter")
        # transformers draws a new row's bias at random, close to the mean.
        torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


def test_special_tokens_can_be_added_after_init_from_but_not_left_out(tmp_path):
    save_model(tmp_path / "base")
    Run(tmp_path, "first").train().export()
    second = Run(tmp_path, "second", context={"init_from": "first/model"}, specialTokens=["<a>"])
    assert load(second.export()).config.vocab_size == 261
    with pytest.raises(JobError, match=r"has 261 tokens, and this model has 260.*specialTokens"):
        Run(tmp_path, "third", context={"init_from": "second/model"})


@pytest.mark.parametrize(
    ("family", "first", "source"),
    [
        ("llama", {"rank": 2}, "first/model"),
        ("llama", {"rank": 4}, "first/model/adapter"),
        pytest.param("llama", None, "first/model", marks=SLOW),
        pytest.param("glm4_moe", None, "first/model", marks=SLOW),
        pytest.param("qwen3_5_moe", {}, "first/model", marks=SLOW),
    ],
)
def test_after_init_from_an_adapter_names_a_base_that_outlives_the_source(
    tmp_path, family, first, source
):
    save_model(tmp_path / "base", family, untrained=0.01)
    earlier = Run(tmp_path, "first", lora=first).train()
    earlier.export()
    run = Run(tmp_path, lora={"rank": 4}, context={"init_from": source})
    assert_same_logits(run.model, earlier.model)
    assert run.notices.keys() == {"TokensTrained"}
    shutil.rmtree(tmp_path / "first")

    export = run.train().export()
    named = read_json(export / "adapter/adapter_config.json")["base_model_name_or_path"]
    assert named == "run/frozen"
    assert WeightFiles(tmp_path / named).shapes == WeightFiles(tmp_path / "base").shapes
    assert_same_logits(load(export), run.model)
    assert_same_logits(on_its_base(tmp_path, export / "adapter"), run.model)


def test_an_adapter_on_random_weights_has_its_base_beside_it(tmp_path):
    run = Run(tmp_path, data="corpus.txt", model={"layers": 1, "hidden": 16, "heads": 2}, lora={})
    adapted = on_its_base(tmp_path, run.train().export() / "adapter")
    assert_same_logits(adapted, run.model, torch.arange(9)[None])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "layers_to_transform": 1}),
        ("qwen3", {"target_modules": "all-linear", "trainable_token_indices": [END, START]}),
        pytest.param("gpt2", {"alpha_pattern": {"h.0.attn.c_attn": 9}}, marks=SLOW),
        pytest.param("gemma3", {"target_modules": ["q_proj"]}, marks=SLOW),
    ],
)
def test_an_adapter_that_peft_saved_is_trained_further(tmp_path, family, settings):
    targets = {"target_modules": ["q_proj", "v_proj"]} if family == "llama" else {}
    theirs = save_peft_adapter(tmp_path, family, **targets | settings)
    run = Run(tmp_path, lora={"adapter": "adapter"})
    assert not run.notices
    assert_same_logits(run.model, theirs)
    assert_same_logits(Run(tmp_path, "merged", context={"init_from": "adapter"}).model, theirs)

    export = run.train().export()
    assert_same_logits(load(export), run.model)
    assert_same_logits(on_its_base(tmp_path, export / "adapter"), run.model)
    assert_same_logits(Run(tmp_path, "again", lora={"adapter": "run"}).model, run.model)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"lora_bias": True}, {}, "has lora_bias=True, which is not supported"),
        ({}, {"lora": {"adapter": "adapter", "dora": True}}, "dora: is True, but lora.adapter has"),
        ({"init_lora_weights": "pissa"}, {}, "has init_lora_weights=pissa"),
        ({"target_modules": ["embed_tokens"]}, {}, "has the tensor .*lora_embedding_A"),
        ({"target_modules": ["lm_head"]}, {}, "adapts lm_head"),
        ({}, {"lora": {"adapter": "adapter", "rank": 4}}, "rank: is 4, but lora.adapter has 3"),
        ({}, {"lora": {"adapter": "base"}}, "base is not a peft adapter"),
        ({}, {"model": {"pretrained": "adapter"}}, "is a LoRA adapter. Set `pretrained` to its"),
    ],
)
def test_an_adapter_that_cannot_be_continued_is_refused(tmp_path, settings, options, message):
    save_peft_adapter(tmp_path, "qwen3", **settings)
    with pytest.raises(JobError, match=message):
        Run(tmp_path, **{"lora": {"adapter": "adapter"}} | options)


def test_an_adapter_for_another_base_is_reported_or_refused(tmp_path):
    save_peft_adapter(tmp_path)
    other = {"model": {"pretrained": "other"}, "lora": {"adapter": "adapter"}}
    save_model(tmp_path / "other")
    assert "is now put on other" in Run(tmp_path, **other).notices["AdapterBaseDiffers"]
    save_model(tmp_path / "other", hidden_size=16)
    with pytest.raises(JobError, match="so it is for another model"):
        Run(tmp_path, **other)
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    with pytest.raises(JobError, match="has an adapter beside its weights"):
        Run(tmp_path)


def test_an_export_of_the_adapter_alone_needs_lora():
    gpt = {"model": {"preset": "42m"}, "data": {"path": "a"}}
    with pytest.raises(ValueError, match=r"needs gpt\.lora"):
        Train.model_validate({"gpt": gpt, "stop": {"steps": 1}, "export": {"adapterOnly": True}})
