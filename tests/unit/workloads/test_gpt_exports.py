"""A model is loaded as `from_pretrained` loads it, and exported as `save_pretrained` saves it."""

import json

import peft
import pytest
import torch
import transformers

from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from deepspeed_trainer.weights import WeightFiles, stored_tensors, write_tensors, write_weights
from dsjob_runtime.failures import JobError
from tests import texts
from tests.language_models import (
    END,
    EOS,
    FAMILIES,
    MULTIMODAL,
    SPARE,
    TEMPLATE,
    Run,
    assert_same_logits,
    chat_tokenizer,
    load,
    read_json,
    save_export,
    save_model,
)
from tests.train_jobs import TEXT
from tests.training import initial_model, open_workload, predictions

QUICK = [("llama", "full"), ("gpt2", "lora"), ("mixtral", "full"), ("qwen3_5", "lora")]
CASES = [
    pytest.param(family, kind, marks=() if (family, kind) in QUICK else pytest.mark.slow)
    for family in (*FAMILIES, *MULTIMODAL)
    for kind in ("full", "lora")
]


def rewrite_weights(folder, change, name="model.safetensors"):
    """Replace a model's files with one that has `change(weights)`."""
    weights = change({key: weight.clone() for key, weight in WeightFiles(folder).items()})
    for file in folder.glob("model*"):
        file.unlink()
    write_tensors(weights, folder / name)
    return weights


def edit_json(path, drop=(), **changes):
    kept = {key: value for key, value in read_json(path).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


def stops(export):
    return read_json(export / "generation_config.json")["eos_token_id"]


@pytest.mark.parametrize(("family", "kind"), CASES)
def test_an_export_has_the_names_class_and_untouched_parts_of_its_base(tmp_path, family, kind):
    base = tmp_path / "base"
    save_model(base, family, untrained=0.01)
    run = Run(tmp_path, lora={} if kind == "lora" else None)
    assert_same_logits(run.model, load(base))
    export = run.train().export(file_bytes=10_000)  # so that a fused weight spans several files
    assert_same_logits(load(export), run.model)

    before, after = WeightFiles(base), WeightFiles(export)
    assert after.shapes == before.shapes
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed
    assert not [key for key in changed if "vis" in key or "multi_modal" in key]
    old, new = (read_json(folder / "config.json") for folder in (base, export))
    assert [new[key] for key in ("model_type", "architectures")] == [
        old[key] for key in ("model_type", "architectures")
    ]
    if kind == "lora":
        assert not [name for name in run.model.state_dict() if "vision" in name and "lora" in name]
        assert_same_logits(
            peft.PeftModel.from_pretrained(load(base), export / "adapter"), run.model
        )
        return
    # The release exported the weights under the model's own names.
    own = {name: tensor.detach() for name, tensor in stored_tensors(run.model).items()}
    write_weights(own.items(), tmp_path / "released")
    for source in ("run/model", "released"):
        second = Run(tmp_path, "second", context={"init_from": source})
        torch.testing.assert_close(stored_tensors(second.model), own, atol=0, rtol=0)
        assert "PartialInit" not in second.notices


def test_unused_tensors_processor_files_and_older_config_keys_are_kept(tmp_path):
    save_model(base := tmp_path / "base")
    extra = {"mtp.0.weight": torch.rand(3), "model.layers.0.rotary_emb.inv_freq": torch.rand(4)}
    rewrite_weights(base, lambda weights: weights | extra, "other.safetensors")
    older = {"rope_theta": 77.0, "torch_dtype": "float32"}
    edit_json(
        base / "config.json",
        drop=["rope_parameters", "dtype"],
        transformers_weights="other.safetensors",
        **older,
    )
    (base / "preprocessor_config.json").write_text("{}")
    run = Run(tmp_path)
    assert_same_logits(run.model, load(base))

    export = run.export(precision="bf16")
    files, config = WeightFiles(export), read_json(export / "config.json")
    assert files.keys() & extra.keys() == {"mtp.0.weight"}
    assert torch.equal(files["mtp.0.weight"], extra["mtp.0.weight"].bfloat16())
    assert (config["rope_theta"], config["torch_dtype"]) == (77, "bfloat16")
    assert load(export).dtype == torch.bfloat16
    assert (export / "preprocessor_config.json").exists()


def test_weights_that_transformers_keeps_in_fp32_are_exported_so(tmp_path):
    save_model(tmp_path / "base", "glm4_moe")
    files = WeightFiles(Run(tmp_path).export(precision="bf16"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="bfloat16")
    theirs.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(dict(files), dict(WeightFiles(tmp_path / "theirs")))
    assert {weight.dtype for weight in files.values()} == {torch.float32, torch.bfloat16}


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (lambda w: w | {HEAD: w[EMBEDDING].clone()}, True),
        (lambda w: {HEAD: w.pop(EMBEDDING)} | w, True),
        (lambda w: w | {HEAD: w[EMBEDDING].flip(1)}, False),
    ],
    ids=["both", "head-only", "different"],
)
def test_a_tied_head_follows_the_files(tmp_path, change, is_tied):
    save_model(tmp_path / "base", untrained=0.01)
    rewrite_weights(tmp_path / "base", change)
    run = Run(tmp_path, lora={})
    assert_same_logits(run.model, load(tmp_path / "base"))
    export = run.train().export()
    assert_same_logits(load(export), run.model)
    assert read_json(export / "config.json")["tie_word_embeddings"] == is_tied
    assert WeightFiles(export).keys() & {EMBEDDING, HEAD} == {EMBEDDING, *[HEAD] * (not is_tied)}
    named = read_json(export / "adapter/adapter_config.json")["base_model_name_or_path"]
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / named), export / "adapter")
    assert_same_logits(adapted, run.model)
    # A released run's checkpoints have no head of their own.
    assert HEAD not in stored_tensors(Run(tmp_path, "old", context={"run_version": 1}).model)


def test_an_encoder_keeps_its_own_head_its_pooler_and_its_older_names(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=208, intermediate_size=16, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(base := tmp_path / "base")
    texts.write_tokenizer(base)
    more = {"bert.pooler.dense.bias": torch.rand(16)}
    more["cls.predictions.decoder.weight"] = torch.rand(208, 16)
    weights = rewrite_weights(
        base, lambda w: {k.replace("Norm.weight", "Norm.gamma"): t for k, t in w.items()} | more
    )
    (tmp_path / "corpus.txt").write_text(TEXT)
    options = {"model": {"pretrained": "base"}, "data": {"path": "corpus.txt"}}
    workload = open_workload("bert", options, tmp_path)
    model, tokens = initial_model(workload).eval(), torch.arange(9)[None]
    expected = transformers.AutoModelForMaskedLM.from_pretrained(base)(tokens).logits
    torch.testing.assert_close(model(tokens).logits, expected)
    export = save_export(workload, model, tmp_path / "run")
    torch.testing.assert_close(dict(WeightFiles(export)), weights)
    torch.testing.assert_close(dict(workload.read_export(export)), stored_tensors(model))


def test_an_export_stops_where_its_answers_end(tmp_path):
    save_model(tmp_path / "base")
    assert stops(Run(tmp_path, "text", data="corpus.txt").export()) == EOS
    export = Run(tmp_path, sample={"prompt": "Tide?", "temperature": 0}).train(40)
    folder = export.export()
    assert stops(folder) == [EOS, END]
    (tmp_path / "ask.txt").write_text("Tide?")
    assert predictions(folder, tmp_path / "ask.txt")[0]["answer"] == "Low"
    assert export.workload.conclude(folder) == {"sample": "Low"}


def test_a_new_model_stops_too_and_init_from_keeps_the_stops(tmp_path):
    chat_tokenizer().save_pretrained(tmp_path / "tokenizer")
    new = {"model": {"layers": 1, "hidden": 16, "heads": 2}, "tokenizer": "tokenizer"}
    data = {"path": "chat.jsonl", "chatTemplate": TEMPLATE.replace(":", "=")}
    assert stops(Run(tmp_path, data=data, **new).export()) == [EOS, END]
    second = Run(tmp_path, "second", "corpus.txt", {"init_from": "run/model"}, **new)
    assert stops(second.export()) == [EOS, END]
    assert "trained with another chat template" in second.notices["TokenizerDiffers"]


def test_a_tokenizer_too_large_for_the_embedding_is_refused_if_the_data_needs_it(tmp_path):
    save_model(tmp_path / "base", vocab_size=SPARE)
    assert not Run(tmp_path).train().notices
    save_model(tmp_path / "base", vocab_size=256, eos_token_id=0)
    with pytest.raises(JobError, match="has 260 tokens, but its embedding has only 256 rows"):
        Run(tmp_path)
    grown = Run(tmp_path, specialTokens=["<s>", "</s>"]).train()
    assert load(grown.export()).config.vocab_size == 260


def test_ordinary_tokens_beyond_the_embedding_get_a_warning_and_then_a_refusal(tmp_path):
    save_model(tmp_path / "base", vocab_size=200, eos_token_id=0)
    byte_tokenizer().save_pretrained(tmp_path / "base")
    run = Run(tmp_path, data="corpus.txt").train()
    assert "has 256 tokens, but its embedding has only 200" in run.notices["TokenizerTooLarge"]
    with pytest.raises(JobError, match="has only 200 rows"):
        run.workload._model.use_tokens([], [], largest=200)


def test_a_folder_with_only_a_tokenizers_config_has_no_tokenizer(tmp_path):
    save_model(tmp_path / "base", "gpt2")
    (tmp_path / "base/tokenizer.json").unlink()
    added = {str(n): {"content": f"<{n}>", "special": False} for n in range(9)}
    (tmp_path / "base/tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": added})
    )
    with pytest.raises(JobError, match="base has no tokenizer"):
        Run(tmp_path)
