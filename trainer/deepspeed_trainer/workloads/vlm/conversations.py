"""Parse conversations with images and videos, and tokenize them with image placeholders."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.text import conversations
from deepspeed_trainer.data.text.conversations import BadRecord, ChatEncoder, Messages
from deepspeed_trainer.workloads.vlm.media import MediaFile

MARKER = "<image>"
IMAGE_TOKEN = -1  # placeholder id for a token whose embedding comes from an image
_MARKERS = re.compile("<image>|<video>|<ImageHere>")
_PLAIN_TEMPLATE = (
    "{% for m in messages %}### {{ m.role }}\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)

File = tuple[str, bool]  # a path, and whether it is a video


def with_chat_template(tokenizer: Any) -> Any:
    """Give the tokenizer a chat template and an EOS token, if it lacks them.

    A base model has no template, and the byte tokenizer has no token to end an answer.
    """
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
    return tokenizer


def parse_record(record: Record) -> tuple[Messages, list[File]]:
    """Return a record's messages, and its files in marker order. Markers become MARKER."""
    if not conversations.is_conversation(record):
        raise BadRecord("it has no `conversations`, `messages` or `instruction`")
    messages = conversations.as_messages(_as_turns(record))
    images, videos = _paths(record, "image"), _paths(record, "video")
    markers = []
    for message in messages:
        found = _MARKERS.findall(message["content"])
        if found and message["role"] == "assistant":
            raise BadRecord(
                f"an answer has the marker {found[0]}, which is only allowed in a question"
            )
        message["content"] = _MARKERS.sub(MARKER, message["content"])
        markers += found
    # Where there are only videos, any marker stands for one.
    video_flags = [marker == "<video>" or not images for marker in markers]
    if (video_flags.count(False), video_flags.count(True)) != (len(images), len(videos)):
        files = f"{len(images)} image(s) and {len(videos)} video(s)"
        raise BadRecord(
            f"it names {files}, but its markers are: {' '.join(markers[:40]) or 'none'}"
        )
    return messages, [
        ((videos if is_video else images).pop(0), is_video) for is_video in video_flags
    ]


def _as_turns(record: Record) -> Record:
    """Convert `instruction` and `output` lists, with one item per turn, to Alpaca's history."""
    questions, answers = record.get("instruction"), record.get("output")
    if not isinstance(questions, list):
        return record
    if not (isinstance(answers, list) and len(answers) == len(questions) > 0):
        raise BadRecord("`instruction` is a list, so `output` must be one of the same length")
    history = [list(pair) for pair in zip(questions[:-1], answers, strict=False)]
    return record | {"history": history, "instruction": questions[-1], "output": answers[-1]}


def _paths(record: Record, kind: str) -> list[str]:
    value = record.get(kind) or record.get(f"{kind}s") or []
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) and "\0" not in path for path in paths):
        raise BadRecord(f"`{kind}` must be a file's path, or a list of them")
    return [path.replace("\\", "/") for path in paths]


@dataclass(frozen=True)
class Sample:
    """A tokenized conversation and the media that it refers to."""

    tokens: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    media: list[MediaFile]


class SampleEncoder:
    """Tokenizes conversations, expanding each marker into placeholders for its image tokens."""

    def __init__(self, tokenizer: Any, image_tokens: int) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self._image_tokens = image_tokens
        self._tokenizer.add_tokens([MARKER], special_tokens=True)  # the model never sees it
        self._marker = self._tokenizer.convert_tokens_to_ids(MARKER)
        self._chat = ChatEncoder(self._tokenizer)

    def encode(self, messages: Messages, media: list[MediaFile]) -> Sample:
        tokens, loss_mask = self._chat.encode(messages, None)
        repeats = self._repeats(tokens, media)
        return Sample(
            np.where(tokens == self._marker, IMAGE_TOKEN, tokens).repeat(repeats),
            loss_mask.repeat(repeats),
            media,
        )

    def encode_prompt(self, messages: Messages, media: list[MediaFile]) -> NDArray[np.int64]:
        """Return the tokens from which the model generates the next answer."""
        encoded = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        tokens = np.array(encoded["input_ids"])
        return np.where(tokens == self._marker, IMAGE_TOKEN, tokens).repeat(
            self._repeats(tokens, media)
        )

    def truncate(self, sample: Sample, length: int) -> Sample | None:
        """Truncate after the last answer token within `length`. Return None if there is none.

        No image is split, because one that crosses `length` comes after that token.
        """
        if not len(answers := np.flatnonzero(sample.loss_mask[1 : length + 1])):
            return None
        tokens, loss_mask = sample.tokens[: answers[-1] + 2], sample.loss_mask[: answers[-1] + 2]
        images = np.cumsum([media_file.images for media_file in sample.media])
        media_count = np.count_nonzero(images * self._image_tokens <= (tokens == IMAGE_TOKEN).sum())
        return Sample(tokens, loss_mask, sample.media[:media_count])

    def _repeats(self, tokens: NDArray[np.int64], media: Sequence[MediaFile]) -> NDArray[np.int64]:
        repeats = np.ones(len(tokens), np.int64)
        marked = tokens == self._marker
        if marked.sum() != len(media):
            raise BadRecord(
                f"the chat template writes {marked.sum()} marker(s) for {len(media)} file(s)"
            )
        repeats[marked] = [media_file.images * self._image_tokens for media_file in media]
        return repeats
