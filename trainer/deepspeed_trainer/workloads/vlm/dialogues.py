"""A record's turns and files, and its tokens with room for each image's."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.text import conversations
from deepspeed_trainer.data.text.conversations import BadRecord, Chat, Messages
from deepspeed_trainer.workloads.vlm.media import Medium

MARKER = "<image>"
SEEN = -1  # in the place of a token that an image gives
_MARKERS = re.compile("<image>|<video>|<ImageHere>")
_PLAIN_TEMPLATE = (
    "{% for m in messages %}### {{ m.role }}\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)

File = tuple[str, bool]  # and whether it is a video


def with_chat(tokenizer: Any) -> Any:
    """A base model has no template, and a tokenizer of bytes no token to end an answer."""
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
    return tokenizer


def read_dialogue(record: Record) -> tuple[Messages, list[File]]:
    """The files come in the order of their markers, which all become MARKER."""
    if not conversations.is_conversation(record):
        raise BadRecord("it has no `conversations`, `messages` or `instruction`")
    messages = conversations.as_messages(_as_turns(record))
    images, videos = (_paths(record, kind) for kind in ("image", "video"))
    markers = []
    for message in messages:
        found = _MARKERS.findall(message["content"])
        if found and message["role"] == "assistant":
            raise BadRecord(f"an answer has the marker {found[0]}, which only a question may")
        message["content"] = _MARKERS.sub(MARKER, message["content"])
        markers += found
    # Where there are only videos, any marker stands for one.
    kinds = [marker == "<video>" or not images for marker in markers]
    if (kinds.count(False), kinds.count(True)) != (len(images), len(videos)):
        files = f"{len(images)} image(s) and {len(videos)} video(s)"
        raise BadRecord(
            f"it names {files}, but its markers are: {' '.join(markers[:40]) or 'none'}"
        )
    return messages, [((videos if is_video else images).pop(0), is_video) for is_video in kinds]


def _as_turns(record: Record) -> Record:
    """`instruction` and `output` may be lists, with an item for each turn."""
    questions, answers = record.get("instruction"), record.get("output")
    if not isinstance(questions, list):
        return record
    if not (isinstance(answers, list) and len(answers) == len(questions) > 0):
        raise BadRecord("`instruction` is a list, so `output` must be one of the same length")
    history = [list(pair) for pair in zip(questions[:-1], answers, strict=False)]
    return record | {"history": history, "instruction": questions[-1], "output": answers[-1]}


def _paths(record: Record, kind: str) -> list[str]:
    given = record.get(kind) or record.get(f"{kind}s") or []
    paths = given if isinstance(given, list) else [given]
    if not all(isinstance(path, str) and "\0" not in path for path in paths):
        raise BadRecord(f"`{kind}` must be a file's path, or a list of them")
    return [path.replace("\\", "/") for path in paths]


@dataclass(frozen=True)
class Sample:
    tokens: NDArray[np.int64]
    learnt: NDArray[np.bool_]
    media: list[Medium]


class Writer:
    def __init__(self, tokenizer: Any, image_tokens: int) -> None:
        self._tokenizer, self._image_tokens = copy.deepcopy(tokenizer), image_tokens
        self._tokenizer.add_tokens([MARKER], special_tokens=True)  # the model never sees it
        self._marker = self._tokenizer.convert_tokens_to_ids(MARKER)
        self._chat = Chat(self._tokenizer)

    def sample(self, messages: Messages, media: list[Medium]) -> Sample:
        tokens, learnt = self._chat.encode(messages, None)
        repeats = self._repeats(tokens, media)
        return Sample(
            np.where(tokens == self._marker, SEEN, tokens).repeat(repeats),
            learnt.repeat(repeats),
            media,
        )

    def prompt(self, messages: Messages, media: list[Medium]) -> NDArray[np.int64]:
        encoded = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        tokens = np.array(encoded["input_ids"])
        return np.where(tokens == self._marker, SEEN, tokens).repeat(self._repeats(tokens, media))

    def cut(self, sample: Sample, length: int) -> Sample | None:
        """To its last answer's token within the length. No image is cut, since any that the length
        ends in comes after that token. None if there is none."""
        if not len(answers := np.flatnonzero(sample.learnt[1 : length + 1])):
            return None
        tokens, learnt = sample.tokens[: answers[-1] + 2], sample.learnt[: answers[-1] + 2]
        images = np.cumsum([medium.images for medium in sample.media])
        kept = np.count_nonzero(images * self._image_tokens <= (tokens == SEEN).sum())
        return Sample(tokens, learnt, sample.media[:kept])

    def _repeats(self, tokens: NDArray[np.int64], media: Sequence[Medium]) -> NDArray[np.int64]:
        repeats, marked = np.ones(len(tokens), np.int64), tokens == self._marker
        if marked.sum() != len(media):
            raise BadRecord(f"the chat template writes {marked.sum()} marker(s) for {len(media)}")
        repeats[marked] = [medium.images * self._image_tokens for medium in media]
        return repeats
