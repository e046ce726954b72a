"""Predict the most probable labels of each text, or the most probable tokens for each mask."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.data.fields import read_inputs
from deepspeed_trainer.data.labels import top_classes
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.workloads.bert import architecture
from deepspeed_trainer.workloads.bert.model import FIELDS

OPTIONS = ("top", "encoding")


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    transformers.logging.disable_progress_bar()
    if not (folder / "tokenizer_config.json").exists():
        raise bad_data("", f"{folder} has no tokenizer, because its job didn't set bert.tokenizer")
    config = transformers.AutoConfig.from_pretrained(folder)
    classifies = config.architectures[0].endswith("Classification")
    model = architecture.auto_class(classifies).from_pretrained(folder).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    fields = getattr(config, FIELDS) if classifies else ["text"]
    max_length = architecture.longest_sample(model)

    for texts in read_inputs(request.input, fields, request.encoding):
        encoded = tokenizer(*texts, truncation=True, max_length=max_length, return_tensors="pt")
        logits = model(**encoded.to(device)).logits[0]
        row = dict(zip(fields, texts, strict=True))
        if classifies:
            for number, probability in top_classes(logits, request.top):
                yield row | {"label": config.id2label[number], "probability": probability}
            continue
        masks = logits[encoded["input_ids"][0] == tokenizer.mask_token_id, : len(tokenizer)]
        if not len(masks):
            raise bad_data("", f"{texts[0][:60]!r} has no {tokenizer.mask_token} to fill")
        for mask, scores in enumerate(masks, 1):
            for number, probability in top_classes(scores, request.top):
                token = tokenizer.decode([number]).strip()
                yield row | {"mask": mask, "token": token, "probability": probability}
