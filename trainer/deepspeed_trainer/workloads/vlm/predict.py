"""The likeliest answer to a question about an image or a video, or to each record's last one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.predicting import Request
from deepspeed_trainer.data import records
from deepspeed_trainer.data.sources import bad_data, local_source
from deepspeed_trainer.data.text.conversations import BadRecord
from deepspeed_trainer.workloads.gpt.predict import USUAL_TOKENS
from deepspeed_trainer.workloads.vlm import exports, store
from deepspeed_trainer.workloads.vlm.dialogues import MARKER, Writer
from deepspeed_trainer.workloads.vlm.media import VIDEO_SUFFIXES, pixels_of
from deepspeed_trainer.workloads.vlm.samples import model_inputs

OPTIONS = ("question", "tokens")


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    given = Path(request.input)
    has_records = local_source("", given).suffix in records.SUFFIXES
    if has_records == bool(request.question):
        raise bad_data("", "give an image or a video with --question, or a file of records without")
    transformers.logging.set_verbosity_error()
    model, design, tokenizer = exports.load(folder)
    model.to(device)
    writer = Writer(tokenizer, design.image_tokens)
    for place, record in (
        _records(given) if has_records else [_asked(given, request.question or "")]
    ):
        try:
            messages, media = store.examined(record, given.parent, design.frames)
            expected = messages.pop()["content"]
            tokens = writer.prompt(messages, media)
        except BadRecord as error:
            raise bad_data("", f"{place}{error}") from error
        inputs = model_inputs(
            tokens[None], [p for m in media for p in pixels_of(m, design)], design
        )
        written = model.language.generate(
            inputs_embeds=model.embed(**{name: t.to(device) for name, t in inputs.items()}),
            max_new_tokens=request.tokens or USUAL_TOKENS,
            do_sample=False,
            eos_token_id=tokenizer.eos_token_id,
        )
        row = {
            "input": " ".join(medium.path for medium in media),
            "question": messages[-1]["content"],
            "answer": tokenizer.decode(written[0], skip_special_tokens=True),
        }
        yield row | ({"expected": expected} if has_records else {})


def _asked(file: Path, question: str) -> tuple[str, records.Record]:
    kind = "video" if file.suffix.lower() in VIDEO_SUFFIXES else "image"
    marked = question if MARKER in question else MARKER + question
    return "", {kind: file.name, "instruction": marked, "output": ""}


def _records(file: Path) -> Iterator[tuple[str, records.Record]]:
    """Each ends with an answer, if only an empty one."""
    for number, (place, record) in enumerate(records.read_records(local_source("", file)), 1):
        if isinstance(record.get("instruction"), str):
            record.setdefault("output", "")
        for turns in (record.get("conversations"), record.get("messages")):
            match turns:
                case [*_, {"from": "human" | "user"} | {"role": "user"}]:
                    turns.append({"role": "assistant", "content": ""})
        yield f"{file}, {store.place_of(place, number, record)}: ", record
