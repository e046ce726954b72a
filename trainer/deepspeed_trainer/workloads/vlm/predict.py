"""Greedy decoding: answer a question about an image or video, or each record's last one."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from deepspeed_trainer.config.predict import Request
from deepspeed_trainer.data import records
from deepspeed_trainer.data.images import read_image
from deepspeed_trainer.data.sources import bad_data, local_source
from deepspeed_trainer.data.text.conversations import Conversation
from deepspeed_trainer.data.text.findings import BadRecord
from deepspeed_trainer.workloads.common.causal_lm import generation
from deepspeed_trainer.workloads.common.language_model import DEFAULT_NEW_TOKENS
from deepspeed_trainer.workloads.vlm import cache, exports
from deepspeed_trainer.workloads.vlm.conversations import MARKER, SampleEncoder
from deepspeed_trainer.workloads.vlm.media import VIDEO_SUFFIXES, MediaFile, normalized, read_frames
from deepspeed_trainer.workloads.vlm.pretrained.encoder import ProcessorEncoder
from deepspeed_trainer.workloads.vlm.pretrained.processor import Processor
from deepspeed_trainer.workloads.vlm.samples import model_inputs

OPTIONS = ("question", "tokens", "encoding")


class _Loaded(NamedTuple):
    """An export, ready to answer."""

    tokenizer: Any
    frames: int  # of a video, at most
    # Takes the arguments of transformers' `generate` last, and returns the new tokens.
    generate: Callable[[Conversation, list[MediaFile], dict[str, Any]], torch.Tensor]


def predict(folder: Path, request: Request, device: torch.device) -> Iterator[dict[str, Any]]:
    path = Path(request.input)
    has_records = local_source("", path).suffix in records.SUFFIXES
    if has_records == bool(request.question):
        raise bad_data("", "pass an image or a video with --question, or a records file without it")
    transformers.logging.set_verbosity_error()
    load = _load if (folder / exports.CONFIG_FILE).exists() else _load_pretrained
    tokenizer, frames, generate = load(folder, device)
    stops = [tokenizer.eos_token_id, *generation.stops(generation.read(folder))]
    options = {"max_new_tokens": request.tokens or DEFAULT_NEW_TOKENS, "eos_token_id": stops}
    examples = (
        _read_records(path, request.encoding)
        if has_records
        else [_question_record(path, request.question or "")]
    )
    for location, record in examples:
        try:
            conversation, media = cache.read_record(record, path.parent, frames)
            messages = conversation.messages
            expected = messages.pop()["content"]
            generated = generate(conversation, media, options | {"do_sample": False})
        except BadRecord as error:
            raise bad_data("", f"{location}{error}") from error
        row = {
            "input": " ".join(media_file.path for media_file in media),
            "question": messages[-1]["content"],
            "answer": generation.answer(tokenizer, generated.tolist(), stops),
        }
        yield row | ({"expected": expected} if has_records else {})


def _load(folder: Path, device: torch.device) -> _Loaded:
    model, design, tokenizer = exports.load(folder)
    model.to(device)
    encoder = SampleEncoder(tokenizer, design.image_tokens)

    def generate(conversation: Conversation, media: list[MediaFile], options: Any) -> Any:
        tokens = encoder.encode_prompt(conversation, media)
        frames = [frame for file in media for frame in read_frames(file, design.image_size)]
        inputs = model_inputs(tokens[None], [normalized(f, design) for f in frames], design)
        embedded = model.embed(**{name: t.to(device) for name, t in inputs.items()})
        return model.language.generate(inputs_embeds=embedded, **options)[0]

    return _Loaded(tokenizer, design.frames, generate)


def _load_pretrained(folder: Path, device: torch.device) -> _Loaded:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="auto")
    model.to(device, torch.float32 if device.type == "cpu" else None)
    processor = Processor(folder, model.config)
    encoder = ProcessorEncoder(processor, [processor.tokenizer.eos_token_id])

    def generate(conversation: Conversation, media: list[MediaFile], options: Any) -> Any:
        tokens = torch.tensor([encoder.encode_prompt(conversation, media)])
        inputs = processor.inputs(tokens, [read_image(Path(file.path)) for file in media])
        inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        generated = model.generate(**{name: t.to(device) for name, t in inputs.items()}, **options)
        return generated[0, tokens.shape[1] :]

    return _Loaded(processor.tokenizer, 1, generate)


def _question_record(file: Path, question: str) -> tuple[str, records.Record]:
    kind = "video" if file.suffix.lower() in VIDEO_SUFFIXES else "image"
    marked = question if MARKER in question else MARKER + question
    return "", {kind: file.name, "instruction": marked, "output": ""}


def _read_records(file: Path, encoding: str | None) -> Iterator[tuple[str, records.Record]]:
    """Yield each record with its location, adding an empty last answer if it has none."""
    source = local_source("", file, encoding)
    for number, (location, record) in enumerate(records.read_records(source), 1):
        if isinstance(record.get("instruction"), str):
            record.setdefault("output", "")
        for turns in (record.get("conversations"), record.get("messages")):
            match turns:
                case [*_, {"from": "human" | "user"} | {"role": "user"}]:
                    turns.append({"role": "assistant", "content": ""})
        yield f"{file}, {cache.record_location(location, number, record)}: ", record
