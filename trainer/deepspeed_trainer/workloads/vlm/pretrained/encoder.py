"""Tokenize conversations with a model's own chat template and its processor's image tokens."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deepspeed_trainer.contracts import RUN_VERSION
from deepspeed_trainer.data.images import BrokenFile, read_image
from deepspeed_trainer.data.text.chat import ChatEncoder
from deepspeed_trainer.data.text.conversations import Conversation, Message
from deepspeed_trainer.data.text.findings import BadRecord, Finding
from deepspeed_trainer.data.text.labels import IGNORED, truncated_size
from deepspeed_trainer.workloads.vlm.conversations import MARKER, Sample
from deepspeed_trainer.workloads.vlm.media import MediaFile
from deepspeed_trainer.workloads.vlm.pretrained.processor import FIELD, Processor, decode


@dataclass(frozen=True)
class ProcessedSample(Sample):
    """A sample that knows which of its images a truncation keeps."""

    prompt_ends: Sequence[int] = ()  # for each image, the end of the untrained tokens that hold it


class ProcessorEncoder:
    """Labels a conversation with a placeholder for each image, and then expands those."""

    run_version = RUN_VERSION

    def __init__(self, processor: Processor, eos_token_ids: Sequence[int]) -> None:
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._placeholder = self._tokenizer.convert_tokens_to_ids(processor.placeholder)
        self._chat = ChatEncoder(self._tokenizer, eos_token_ids, {})

    def encode(
        self, conversation: Conversation, media: list[MediaFile]
    ) -> tuple[Sample, list[Finding]]:
        encoded, findings = self._chat.encode(self._with_parts(conversation, media))
        pairs = zip(encoded.ids.tolist(), encoded.labels.tolist(), strict=True)
        tokens: list[int] = []
        labels: list[int] = []
        ends: list[int] = []
        for is_prompt, run in itertools.groupby(pairs, lambda pair: pair[1] == IGNORED):
            ids, targets = map(list, zip(*run, strict=True))
            if is_prompt and (count := ids.count(self._placeholder)):
                ids = self._expand(ids, media[len(ends) : len(ends) + count])
                targets = [IGNORED] * len(ids)
                ends += [len(tokens) + len(ids)] * count
            tokens += ids
            labels += targets
        # Images that come after the last answer are left out, as the tokens end there.
        answered = conversation.messages[: max(conversation.answers, default=-1) + 1]
        if len(ends) < (needed := sum(message["content"].count(MARKER) for message in answered)):
            raise _miscounted(len(ends), needed)
        sample = ProcessedSample(
            np.array(tokens), np.array(labels), media[: len(ends)], encoded.stops, ends
        )
        return sample, findings

    def encode_prompt(self, conversation: Conversation, media: list[MediaFile]) -> list[int]:
        """Return the tokens from which the model generates the next answer."""
        return self._expand(self._chat.encode_prompt(self._with_parts(conversation, media)), media)

    def truncate(self, sample: ProcessedSample, length: int) -> Sample | None:
        """Truncate after the last answer token within `length`, which never splits an image."""
        if not (end := truncated_size(sample.labels, length)):
            return None
        kept = sum(prompt_end <= end for prompt_end in sample.prompt_ends)
        return Sample(sample.tokens[:end], sample.labels[:end], sample.media[:kept], sample.stops)

    def _with_parts(self, conversation: Conversation, media: list[MediaFile]) -> Conversation:
        """Turn each marker into an image part, for which the template writes its placeholder."""
        if video := next((file for file in media if file.frames is not None), None):
            raise BadRecord(f"{video.path} is a video, and {FIELD} takes only images")
        reserved = self._tokenizer.convert_ids_to_tokens(
            [self._placeholder, self._processor.image_token]
        )
        for message, token in itertools.product(conversation.messages, reserved):
            if token != MARKER and token in message["content"]:
                raise BadRecord(f"it has the model's own {token}. Mark an image with {MARKER}")
        return dataclasses.replace(conversation, messages=list(map(_split, conversation.messages)))

    def _expand(self, ids: list[int], media: list[MediaFile]) -> list[int]:
        """Replace the placeholders in the text, since a replacement may merge with its context."""
        text = decode(self._tokenizer, ids)
        if self._tokenize(text) != ids:
            raise BadRecord("the tokenizer does not decode its question to the same text")
        first, *rest = text.split(self._processor.placeholder)
        if len(rest) != len(media):
            raise _miscounted(len(rest), len(media))
        pieces = (self._image_text(file) + after for file, after in zip(media, rest, strict=True))
        return self._tokenize(first + "".join(pieces))

    def _image_text(self, file: MediaFile) -> str:
        try:
            return self._processor.image_text(read_image(Path(file.path)).size)
        except (BrokenFile, ValueError) as error:  # such as an extreme aspect ratio
            raise BadRecord(f"the processor can't take {file.path}: {error}") from error

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])


def _split(message: Message) -> Message:
    if MARKER not in message["content"]:
        return message
    parts: list[dict[str, Any]] = []
    for number, text in enumerate(message["content"].split(MARKER)):
        parts += [{"type": "image"}] if number else []
        parts += [{"type": "text", "text": text}] if text else []
    return message | {"content": parts}


def _miscounted(placeholders: int, images: int) -> BadRecord:
    return BadRecord(
        f"the chat template writes {placeholders} placeholder(s) for {images} image(s)"
    )
