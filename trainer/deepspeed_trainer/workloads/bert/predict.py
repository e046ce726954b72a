"""The likeliest labels of each text, or the likeliest tokens for each mask in it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.predicting import Request
from deepspeed_trainer.data.labels import likeliest
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.data.text.inputs import read_inputs
from deepspeed_trainer.workloads.bert import architecture
from deepspeed_trainer.workloads.bert.model import FIELDS

OPTIONS = ("top",)


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    transformers.logging.disable_progress_bar()
    if not (folder / "tokenizer_config.json").exists():
        raise bad_data("", f"{folder} has no tokenizer, as its job named none in bert.tokenizer")
    config = transformers.AutoConfig.from_pretrained(folder)
    classifies = config.architectures[0].endswith("Classification")
    model = architecture.auto_class(classifies).from_pretrained(folder).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    fields, longest = (
        getattr(config, FIELDS) if classifies else ["text"],
        architecture.longest_sample(model),
    )

    for texts in read_inputs(request.input, fields):
        encoded = tokenizer(*texts, truncation=True, max_length=longest, return_tensors="pt")
        logits, given = model(**encoded.to(device)).logits[0], dict(zip(fields, texts, strict=True))
        if classifies:
            for number, probability in likeliest(logits, request.top):
                yield given | {"label": config.id2label[number], "probability": probability}
            continue
        masks = logits[encoded["input_ids"][0] == tokenizer.mask_token_id, : len(tokenizer)]
        if not len(masks):
            raise bad_data("", f"{texts[0][:60]!r} has no {tokenizer.mask_token} to fill")
        for mask, scores in enumerate(masks, 1):
            for number, probability in likeliest(scores, request.top):
                token = tokenizer.decode([number]).strip()
                yield given | {"mask": mask, "token": token, "probability": probability}
