"""Fields that change what a record means, and so must never be ignored in silence."""

import dataclasses
from collections.abc import Iterator

from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.text.conversations import REASONING_KEYS, Conversation, has_parts
from deepspeed_trainer.data.text.findings import Finding

_PREFERENCE_KEYS = ("chosen", "rejected", "rejected_response", "rejected_messages")
_LABEL_KEYS = ("label", "kto_tag")
_MEDIA = ("image", "video", "audio")
_MEDIA_KEYS = (*_MEDIA, *(f"{kind}s" for kind in _MEDIA))
_OTHER_KEYS = ("labels", "weight", "tool_calls", "completion", *REASONING_KEYS)
# These may only repeat a turn of the conversation beside them.
_TEXT_KEYS = ("prompt", "response", "output", "history", "documents")
KEYS = (*_PREFERENCE_KEYS, *_LABEL_KEYS, *_MEDIA_KEYS, *_OTHER_KEYS)

PAIRS = Finding(
    "PartsDropped",
    "are preference pairs, whose `chosen` and `rejected` answers supervised tuning does not read",
    "Make the chosen answer the last turn, or the `completion`. To learn from both, set "
    "gpt.objective.name to dpo.",
    is_loss=True,
)
UNDESIRABLE = Finding(
    "RecordsSkipped", "are skipped, because their label is false: the model must not answer so"
)
NO_ANSWER = Finding("RecordsSkipped", "are skipped, because they have no answer to train on")
_MEDIA_DROPPED = Finding(
    "PartsDropped",
    "have images, video or audio, which this workload does not read",
    "Use the `vlm` workload for images and video.",
    is_loss=True,
)


def is_pair(record: Record) -> bool:
    return any(_has(record, key) for key in _PREFERENCE_KEYS)


def is_undesirable(record: Record) -> bool:
    """Return whether the record is a negative example in KTO's format."""
    return any(_as_boolean(record.get(key)) is False for key in _LABEL_KEYS)


def ignored_text(record: Record, used: tuple[str, ...], texts: list[str]) -> Iterator[Finding]:
    """Yield a finding for each field of another format, unless one of `texts` repeats it."""
    for key in _TEXT_KEYS:
        is_unread = key not in used and _has(record, key)
        if is_unread and not any(str(record[key]).strip() in text for text in texts):
            yield _ignored(key)


def unanswerable(record: Record, conversation: Conversation) -> Iterator[Finding]:
    """Yield why a conversation's answers can't be trained on, and clear them if they must not."""
    if is_undesirable(record):
        conversation.answers.clear()
        yield UNDESIRABLE
    elif is_pair(record) and len(conversation.messages) - 1 not in conversation.answers:
        yield PAIRS
    elif not conversation.answers:
        yield NO_ANSWER


def ignored(record: Record, used: tuple[str, ...], has_answers: bool) -> Iterator[Finding]:
    """Yield a finding for each such field that the record has, and that is not among `used`."""
    for key in KEYS:
        if key in used or not _has(record, key):
            continue
        if key in _MEDIA_KEYS:
            yield _MEDIA_DROPPED
        elif not (has_answers and key in _LABEL_KEYS and _as_boolean(record[key]) is not None):
            yield _ignored(key)


def without_media(conversation: Conversation) -> Conversation:
    """Remove the images, video and audio from a conversation's messages, with a finding."""
    messages, findings = [], list(conversation.findings)
    for message in conversation.messages:
        parts = message["content"]
        if has_parts(message):
            message = message | {"content": [part for part in parts if not media_kind(part)]}
        if message["content"] != parts or any(_has(message, key) for key in _MEDIA_KEYS):
            findings.append(_MEDIA_DROPPED)
        messages.append(message)
    return dataclasses.replace(conversation, messages=messages, findings=findings)


def media_kind(part: object) -> str | None:
    """Return whether a part of a message's content is an image, a video or audio."""
    kind = str(part.get("type") or list(part)) if isinstance(part, dict) else ""
    return next((medium for medium in _MEDIA if medium in kind), None)


def _ignored(key: str) -> Finding:
    return Finding("FieldsIgnored", f"have a field `{key}`, which training ignores")


def _has(record: Record, key: str) -> bool:
    return record.get(key) not in (None, "", [], "[]")


def _as_boolean(value: object) -> bool | None:
    """Parse true or false, which CSV has as text. A number may be a class, and is neither."""
    return {"true": True, "false": False}.get(str(value).strip().lower())
