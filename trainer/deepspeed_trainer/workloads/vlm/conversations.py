"""Parse conversations with images and videos, and tokenize them with image placeholders."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.contracts import RUN_VERSION
from deepspeed_trainer.data.preview import IMAGE_TOKEN
from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.text import conversations, format_1, record_fields
from deepspeed_trainer.data.text.chat import ChatEncoder
from deepspeed_trainer.data.text.conversations import Conversation, Message
from deepspeed_trainer.data.text.findings import BadRecord, Finding
from deepspeed_trainer.data.text.labels import IGNORED, truncated_size
from deepspeed_trainer.workloads.vlm.media import MediaFile

MARKER = "<image>"
_MARKERS = re.compile("<image>|<video>|<ImageHere>")
_MEDIA_KEYS = ("image", "images", "video", "videos")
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


def parse_record(record: Record, run_version: int = RUN_VERSION) -> tuple[Conversation, list[File]]:
    """Return a record's conversation, and its files in marker order. Markers become MARKER."""
    if not conversations.is_conversation(record):
        raise BadRecord("it has no `conversations`, `messages` or `instruction`")
    if run_version == 1:
        conversation = Conversation(format_1.as_messages(_as_turns(record)), answers=[])
    else:
        conversation = conversations.parse(_as_turns(record))
        used = (*conversation.used_keys, *_MEDIA_KEYS)
        conversation.findings += record_fields.ignored(record, used, has_answers=True)
        conversation.findings += record_fields.unanswerable(record, conversation)
    images, videos = _paths(record, "image"), _paths(record, "video")
    markers = []
    for message in conversation.messages:
        message["content"] = _as_text(message)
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
    return conversation, [
        ((videos if is_video else images).pop(0), is_video) for is_video in video_flags
    ]


def _as_text(message: Message) -> str:
    """Return a message's content as text, with a marker for each part that is an image or video."""
    if not isinstance(content := message["content"], list):
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    texts = []
    for part in content:
        if (kind := record_fields.media_kind(part)) in ("image", "video"):
            texts.append(f"<{kind}>")
        elif isinstance(part, dict) and not kind:
            texts.append(conversations.text_of(part, "text"))
        else:
            raise BadRecord("a part of a message must be text, an image or a video")
    return "".join(texts)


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
    labels: NDArray[np.int64]
    media: list[MediaFile]
    stops: frozenset[int] = frozenset()

    @property
    def loss_mask(self) -> NDArray[np.bool_]:
        mask: NDArray[np.bool_] = self.labels != IGNORED
        return mask


class Encoder(Protocol):
    """Tokenizes conversations for a model."""

    run_version: int

    def encode(
        self, conversation: Conversation, media: list[MediaFile]
    ) -> tuple[Sample, list[Finding]]: ...

    def truncate(self, sample: Any, length: int) -> Sample | None:
        """Truncate a result of `encode` after the last answer token within `length`, if any."""


class SampleEncoder:
    """Tokenizes conversations, expanding each marker into placeholders for its image tokens."""

    def __init__(
        self,
        tokenizer: Any,
        image_tokens: int,
        eos_token_ids: Sequence[int] = (),
        run_version: int = RUN_VERSION,
    ) -> None:
        """A run of version 1 keeps the tokens that it began with."""
        self.run_version = run_version
        self._tokenizer = copy.deepcopy(tokenizer)
        self._image_tokens = image_tokens
        self._tokenizer.add_tokens([MARKER], special_tokens=True)  # the model never sees it
        self._marker = self._tokenizer.convert_tokens_to_ids(MARKER)
        self._chat = ChatEncoder(self._tokenizer, eos_token_ids, {})
        self._released_chat = format_1.ReleasedChatEncoder(self._tokenizer)

    def encode(
        self, conversation: Conversation, media: list[MediaFile]
    ) -> tuple[Sample, list[Finding]]:
        findings: list[Finding] = []
        if self.run_version == 1:
            encoded = self._released_chat.encode(conversation.messages, None)
        else:
            encoded, findings = self._chat.encode(conversation)
        tokens = encoded.ids.astype(np.int64)
        shown = np.count_nonzero(tokens == self._marker)
        if shown < len(media) and len(conversation.messages) - 1 not in conversation.answers:
            media = media[:shown]  # the others come after the last answer, where the tokens end
        repeats = self._repeats(tokens, media)
        sample = Sample(
            tokens=np.where(tokens == self._marker, IMAGE_TOKEN, tokens).repeat(repeats),
            labels=encoded.labels.astype(np.int64).repeat(repeats),
            media=media,
            stops=encoded.stops,
        )
        return sample, findings

    def encode_prompt(
        self, conversation: Conversation, media: list[MediaFile]
    ) -> NDArray[np.int64]:
        """Return the tokens from which the model generates the next answer."""
        tokens = np.array(self._chat.encode_prompt(conversation))
        return np.where(tokens == self._marker, IMAGE_TOKEN, tokens).repeat(
            self._repeats(tokens, media)
        )

    def truncate(self, sample: Sample, length: int) -> Sample | None:
        """Truncate after the last answer token within `length`. Return None if there is none.

        No image is split, because one that crosses `length` comes after that token.
        """
        if not (end := truncated_size(sample.labels, length)):
            return None
        tokens, labels = sample.tokens[:end], sample.labels[:end]
        images = np.cumsum([media_file.images for media_file in sample.media])
        media_count = np.count_nonzero(images * self._image_tokens <= (tokens == IMAGE_TOKEN).sum())
        return Sample(tokens, labels, sample.media[:media_count], sample.stops)

    def _repeats(self, tokens: NDArray[np.int64], media: Sequence[MediaFile]) -> NDArray[np.int64]:
        repeats = np.ones(len(tokens), np.int64)
        marked = tokens == self._marker
        if marked.sum() != len(media):
            raise BadRecord(
                f"the chat template writes {marked.sum()} marker(s) for {len(media)} file(s)"
            )
        repeats[marked] = [media_file.images * self._image_tokens for media_file in media]
        return repeats
