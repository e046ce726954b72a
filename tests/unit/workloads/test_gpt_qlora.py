"""QLoRA, DoRA and `modulesToSave`, against peft on transformers' own quantized models."""

import contextlib

import peft
import pytest
import torch
import transformers

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.conflicts import conflicts
from deepspeed_trainer.sizing.memory import memory
from deepspeed_trainer.sizing.tracing import longest_sample, trace
from deepspeed_trainer.weights import WeightFiles, stored_tensors
from deepspeed_trainer.workloads.gpt import predict
from dsjob_runtime.failures import JobError
from tests.helpers import slow_except
from tests.language_models import TOKENS, Run, assert_same_logits, load, read_json, save_model
from tests.training import open_gpt

SLOW = pytest.mark.slow
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
QUANTIZED = {"pretrained": "base", "quantization": "nf4"}
DORA = {"dora": True}
# The family, how the base is quantized, and the adapter. llama, gpt2 and gemma3 tie the head.
CASES = {
    "qlora": ("llama", "on loading", {}),
    "qlora-conv1d": ("gpt2", "on loading", {"targets": ["c_attn"]}),
    "qlora-biases": ("phi", "on loading", {}),
    "qlora-tower": ("gemma3", "on loading", {}),
    "qlora-experts": ("mixtral", "on loading", {}),
    "stored": ("qwen3", {"bnb_4bit_use_double_quant": True}, {}),
    "stored-conv1d": ("gpt2", {}, {}),
    "stored-in-part": ("qwen3", {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}, {}),
    "stored-as-bf16": ("llama", {"bnb_4bit_quant_storage": "bfloat16"}, {}),
    "dora": ("llama", None, DORA),
    "dora-conv1d": ("gpt2", None, DORA),
    "dora-dropout": ("phi", None, DORA | {"dropout": 0.3}),
    "saved-head": ("phi", None, {"modulesToSave": ["lm_head", "input_layernorm"]}),
    "saved-tied": ("llama", None, {"modulesToSave": ["embed_tokens"]}),
    "saved-tied-conv1d": ("gpt2", None, {"modulesToSave": ["lm_head", "h.1.mlp"]}),
    "saved-tower": ("gemma3", None, {"modulesToSave": ["q_proj"]}),
    "saved-router": ("mixtral", None, {"modulesToSave": ["gate"]}),
    "saved-norm": ("qwen3", None, {"modulesToSave": ["norm"]}),  # and not q_norm
    "all": ("qwen3", "on loading", DORA | {"modulesToSave": ["model.norm", "down_proj"]}),
}
NO_DROPOUT = {"gpt2": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)}


def load_quantized(folder, **settings):
    settings = transformers.BitsAndBytesConfig(**NF4 | settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )


def start(storage, family, quantization, lora):
    sizes = {"hidden_size": 64, "initializer_range": 0.1} | NO_DROPOUT.get(family, {})
    if isinstance(quantization, dict):
        save_model(storage / "original", family, **sizes)
        load_quantized(storage / "original", **quantization).save_pretrained(storage / "base")
        transformers.AutoTokenizer.from_pretrained(storage / "original").save_pretrained(
            storage / "base"
        )
    else:
        save_model(storage / "base", family, **sizes)
    model = {"pretrained": "base"} if quantization is None else QUANTIZED
    return Run(storage, model=model, lora=lora)


def in_peft(storage, adapter):
    """Load an adapter as the docs say."""
    options = {"dtype": torch.float32, "device_map": "cpu"}
    is_stored = "quantization_config" in read_json(storage / "base/config.json")
    if (file := adapter / "quantization_config.json").exists() and not is_stored:
        options["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(read_json(file))
    with contextlib.chdir(storage):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # its inference kernel computes in bf16
    return model


def losses(model, steps=4):
    torch.manual_seed(1)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-4)
    found = []
    for _ in range(steps):
        optimizer.zero_grad()
        # Given labels, transformers would add a load-balancing loss for dsjob's router logits.
        logits = model.train()(input_ids=TOKENS, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), TOKENS[:, 1:])
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def assert_close_logits(model, other):
    logits = [m.eval()(input_ids=TOKENS, use_cache=False).logits for m in (model, other)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", slow_except(["all"], CASES))
def test_it_has_the_losses_of_peft_and_its_exports_load(tmp_path, name):
    run = start(tmp_path, *CASES[name])
    assert ("ExpertsNotQuantized" in run.notices) == (name == "qlora-experts")
    theirs = in_peft(tmp_path, run.export(adapter_only=True))
    expected = losses(theirs)
    assert expected[-1] < expected[0] - 0.1
    assert losses(run.model) == pytest.approx(expected, abs=1e-5, rel=0)

    export = run.export(file_bytes=50_000)
    assert "quantization_config" not in read_json(export / "config.json")
    files, index = WeightFiles(export), read_json(export / "model.safetensors.index.json")
    assert index["metadata"]["total_size"] == sum(files[key].nbytes for key in files)
    assert_close_logits(load(export), theirs)
    assert_close_logits(in_peft(tmp_path, export / "adapter"), run.model)
    assert_close_logits(predict.load(export / "adapter", tmp_path)[1], run.model)


@SLOW
@pytest.mark.parametrize("name", ["qlora", "stored", "dora-conv1d", "saved-tied", "all"])
def test_an_adapter_is_trained_further_or_merged(tmp_path, name):
    first = start(tmp_path, *CASES[name]).train()
    theirs = in_peft(tmp_path, first.export(adapter_only=True))
    theirs.save_pretrained(tmp_path / "resaved", save_embedding_layers=False)
    model = first.workload.options.model.as_given()
    for adapter in ("run", "resaved"):
        again = Run(tmp_path, "again", model=model, lora={"adapter": adapter})
        assert_close_logits(again.model, first.model)
    if name != "stored":
        merged = Run(tmp_path, "merged", context={"init_from": "run/model"})
        assert_close_logits(merged.model, first.model)


@SLOW
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi"])
def test_a_new_adapter_starts_as_the_model_that_transformers_quantizes(tmp_path, family):
    run = start(tmp_path, family, "on loading", DORA)
    theirs = load_quantized(tmp_path / "base").train()
    logits = [m(input_ids=TOKENS).logits for m in (run.model, theirs, load(tmp_path / "base"))]
    torch.testing.assert_close(logits[0], logits[1])
    assert not torch.allclose(logits[0], logits[2], atol=1e-2)


@SLOW
def test_dora_starts_as_the_model_of_init_from(tmp_path):
    first = start(tmp_path, "llama", None, None).train()
    first.export()
    run = Run(tmp_path, "second", lora=DORA, context={"init_from": "run/model"})
    assert_same_logits(run.model, first.model)
    assert_close_logits(in_peft(tmp_path, run.train().export() / "adapter"), run.model)


@SLOW
def test_new_tokens_are_trained_in_a_saved_embedding(tmp_path):
    save_model(tmp_path / "base", untrained=0)
    run = Run(tmp_path, lora={"modulesToSave": ["lm_head"]}, specialTokens=["<low>"]).train()
    assert not run.notices
    assert not any("token_rows" in name for name in stored_tensors(run.model))
    export = run.export(adapter_only=True)
    assert_close_logits(in_peft(tmp_path, export), run.model)
    assert_close_logits(predict.load(export, tmp_path)[1], run.model)


@SLOW
def test_an_adapter_that_untied_its_head_is_refused(tmp_path):
    save_model(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        peft.get_peft_model(load(tmp_path / "base"), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(JobError, match=r"has untied lm_head\.weight from model\.embed_tokens"):
        Run(tmp_path, lora={"adapter": "adapter"})


@SLOW
@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["head"], "no module 'head' with weights. It has .*embed_tokens"),
        (["act_fn"], "no module 'act_fn' with weights"),
        (["mlp", "up_proj"], "up_proj is inside another"),
        (["mlp", "self_attn"], "leaves no layer for LoRA"),
    ],
)
def test_modules_that_cannot_be_saved_are_refused(tmp_path, modules, message):
    with pytest.raises(JobError, match=f"lora.modulesToSave: .*{message}"):
        start(tmp_path, "llama", None, {"modulesToSave": modules})


@SLOW
def test_a_stored_quantization_must_be_nf4_and_asked_for(tmp_path):
    with pytest.raises(JobError, match="quantized, and not to NF4"):
        start(tmp_path, "llama", {"bnb_4bit_quant_type": "fp4"}, {})
    start(tmp_path, "llama", {}, {})
    with pytest.raises(JobError, match="set its `quantization` to nf4"):
        Run(tmp_path, lora={})
    with pytest.raises(JobError, match=r"modulesToSave: .*up_proj\.weight is stored quantized"):
        Run(tmp_path, model=QUANTIZED, lora={"modulesToSave": ["up_proj"]})


@SLOW
def test_an_adapter_of_a_quantized_base_is_reported_on_the_original(tmp_path):
    start(tmp_path, *CASES["qlora"]).export()
    run = Run(tmp_path, "again", lora={"adapter": "run"})
    assert "on a quantized base" in run.notices["AdapterBaseDiffers"]


@SLOW
def test_a_block_compiles_to_one_graph(tmp_path):
    mlp = start(tmp_path, *CASES["all"]).train().model.model.layers[0].mlp
    inputs = torch.randn(3, 64, requires_grad=True)
    outputs = [f(inputs) for f in (mlp, torch.compile(mlp, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(o.sum(), inputs) for o in outputs))


GPT = {"model": QUANTIZED, "lora": {}, "data": {"path": "a"}}
VLM = {"vision": {"pretrained": "a"}, "language": {"pretrained": "b"}, "data": {"path": "c"}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gpt": GPT | {"lora": None}}, "gpt.model.quantization: needs gpt.lora"),
        ({"gpt": GPT, "initFrom": "a"}, "gpt.model.quantization: can't be used with initFrom"),
        ({"gpt": GPT, "engine": "chunked"}, "gpt.model.quantization: can't be used with the chu"),
        ({"gpt": GPT, "offload": {"parameters": "cpu"}}, "gpt.model.quantization: can't be used"),
        ({"vlm": VLM | {"lora": DORA}}, "vlm.lora.dora: is only supported for gpt"),
    ],
)
def test_what_is_not_supported_is_a_conflict(settings, expected):
    (conflict,) = conflicts(Train.model_validate(settings | {"stop": {"steps": 1}}), ranks=2)
    assert ": ".join(conflict).startswith(expected)


def sized(storage, quantization):
    model = {"layers": 2, "hidden": 512, "heads": 4, "quantization": quantization}
    data = {"synthetic": {"vocabulary": 256}, "sequenceLength": 16}
    return open_gpt({"model": model, "lora": {"rank": 1}, "data": data}, storage)


def bytes_in_a_step(workload):
    """Return the bytes of the frozen weights in bf16, and of all else that a pass keeps."""
    model = workload.build_model()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(workload.initial_weight(name, parameter.shape))
    model.to(torch.bfloat16)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        workload.summed_loss(model, workload.training_samples().batch([0], 0).tensors)
    weights = {keep(p).untyped_storage().data_ptr() for p in model.parameters()}
    return sum(kept[key] for key in weights), sum(kept[key] for key in kept.keys() - weights)


@SLOW
def test_a_4_bit_base_takes_under_035_of_the_memory_as_estimated(tmp_path):
    workloads = [sized(tmp_path, quantization) for quantization in ("nf4", None)]
    (small, activations), (large, usual) = map(bytes_in_a_step, workloads)
    assert small / large < 0.35
    assert activations <= usual  # no dequantized weight is kept

    config = Train.model_validate({"gpt": GPT, "stop": {"steps": 1}, "precision": "bf16"})
    batches = [longest_sample(workload.training_samples()) for workload in workloads]
    sizes = [trace(*pair, torch.bfloat16) for pair in zip(workloads, batches, strict=True)]
    assert [memory(size, config, 1).weights for size in sizes] == [small, large]
    assert sizes[0].parameters == sizes[1].parameters
    assert batches[0].work.flops == batches[1].work.flops
