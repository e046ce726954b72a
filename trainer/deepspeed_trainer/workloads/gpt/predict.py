"""Greedy decoding: answer each text, or continue it if the model has no chat template."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.data.fields import read_inputs
from deepspeed_trainer.workloads.common.language_model import DEFAULT_NEW_TOKENS

OPTIONS = ("tokens", "encoding")


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    tokenizer, model = load(folder)
    model.to(device)
    for (text,) in read_inputs(request.input, ["text"], request.encoding):
        prompt = prompt_tokens(tokenizer, text, is_chat=bool(tokenizer.chat_template)).to(device)
        tokens = model.generate(
            prompt, max_new_tokens=request.tokens or DEFAULT_NEW_TOKENS, do_sample=False
        )
        answer = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
        yield {"text": text, "answer": answer}


def load(folder: Path) -> tuple[Any, Any]:
    """Return the tokenizer and the model of an export."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder), model


def prompt_tokens(tokenizer: Any, text: str, is_chat: bool) -> Any:
    """Tokenize a prompt, as a user's turn if `is_chat`."""
    if is_chat:
        question = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    return tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt")["input_ids"]
