"""Greedy decoding: answer each text, or continue it if the model has no chat template."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.fields import read_inputs
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.weights import ADAPTER_CONFIG, WeightFiles
from deepspeed_trainer.workloads.common import hub, nf4
from deepspeed_trainer.workloads.common.causal_lm import generation
from deepspeed_trainer.workloads.common.language_model import DEFAULT_NEW_TOKENS
from deepspeed_trainer.workloads.common.pretrained import ADAPTER_FILES
from deepspeed_trainer.workloads.common.quantization import Quantization
from deepspeed_trainer.workloads.common.saved_adapter import PREFIX
from dsjob_runtime.wire.urls import is_url

OPTIONS = ("encoding", "storage", "tokens")


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    config = folder / "config.json"
    classes = json.loads(config.read_bytes()).get("architectures") if config.exists() else None
    if any(name.endswith("ForSequenceClassification") for name in classes or ()):
        remedy = "Load it with transformers' AutoModelForSequenceClassification"
        raise bad_data("", f"{folder} is a reward model, which generates no text. {remedy}")
    tokenizer, model = load(folder, Path(request.storage) if request.storage else None)
    model.to(device)
    stops = generation.stops(generation.read(folder))
    for (text,) in read_inputs(request.input, ["text"], request.encoding):
        prompt = prompt_tokens(tokenizer, text, is_chat=bool(tokenizer.chat_template)).to(device)
        tokens = model.generate(
            prompt, max_new_tokens=request.tokens or DEFAULT_NEW_TOKENS, do_sample=False
        )
        answer = generation.answer(tokenizer, tokens[0, prompt.shape[1] :].tolist(), stops)
        yield {"text": text, "answer": answer}


def load(folder: Path, storage: Path | None = None) -> tuple[Any, Any]:
    """Return the tokenizer and the model of an export. An adapter's base is under `storage`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not (folder / ADAPTER_CONFIG).exists():
        return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(folder)
    import peft

    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    base = _base_folder(config, folder, storage)
    model = _load_base(base, folder)
    if _has_new_rows(config, model) or _has_larger_embedding(folder, model):
        model.resize_token_embeddings(len(tokenizer))
    model = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return tokenizer, model


def prompt_tokens(tokenizer: Any, text: str, is_chat: bool, variables: Any = None) -> Any:
    """Tokenize a prompt, as a user's turn if `is_chat`. `variables` are the template's."""
    if is_chat:
        question = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, tokenize=False, **(variables or {})
        )
    return tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt")["input_ids"]


def _load_base(base: Path, adapter: Path) -> Any:
    """Load an adapter's base in fp32, with the values that it had in training."""
    nf4.import_bitsandbytes()
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if getattr(model, "is_quantized", False):  # merging would round the adapter to 4 bits
        return model.dequantize()
    if quantization := Quantization.of_adapter(adapter, model):
        for name, weight in model.named_parameters():
            weight.data = quantization.rounded(name, weight.data)
    return model


def _has_larger_embedding(adapter: Path, model: Any) -> bool:
    embedding = model.get_input_embeddings().weight
    name = next(name for name, weight in model.named_parameters() if weight is embedding)
    shape = WeightFiles(adapter, ADAPTER_FILES).shapes.get(PREFIX + name)
    return bool(shape and shape[0] > len(embedding))


def _has_new_rows(config: dict[str, Any], model: Any) -> bool:
    tokens = config.get("trainable_token_indices") or [0]
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    return bool(max(map(max, lists)) >= model.get_input_embeddings().num_embeddings)


def _base_folder(config: dict[str, Any], adapter: Path, storage: Path | None) -> Path:
    """Find or download an adapter's base. By default, the storage root is the nearest with it."""
    name, revision = config["base_model_name_or_path"], config.get("revision")
    wanted = hub.CACHE if revision else f"{name}/config.json"
    root = storage or next((p for p in adapter.resolve().parents if (p / wanted).exists()), Path())
    if not (revision or is_url(name) or (root / wanted).exists()):
        problem = f"{adapter} is an adapter for {name}, which was not found"
        raise bad_data("", f"{problem}. Pass the job's storage root with --storage")
    field = "gpt.model.pretrained"
    context = Context(0, root, root, pins={f"{field}={name}": revision} if revision else {})
    return hub.fetch(field, name, context, weights=True)
