"""Tokenization as release 0.1 did it, mistakes included. Never change what it computes.

A run of that release knows its data only by a digest of those tokens. Computing them again is the
only way to tell that the data is the same, and whether today's tokens differ.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.data import records
from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.sources import Source
from deepspeed_trainer.data.text import tokenization
from deepspeed_trainer.data.text.conversations import TURN_KEYS, Messages, text_of
from deepspeed_trainer.data.text.corpus import CHAT, TEXT, Corpus
from deepspeed_trainer.data.text.findings import BadRecord, Finding
from deepspeed_trainer.data.text.labels import IGNORED, Labelled
from deepspeed_trainer.data.text.template import common_prefix_length
from deepspeed_trainer.data.text.tokenization import TextBlock

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".parquet")

_PROMPT_KEYS = ("instruction", "input", "context")  # the last is Dolly's
_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "tool": "tool",
    "observation": "tool",
}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PLACEHOLDER = "\ue000"  # a character that no answer begins or ends with


def digest(corpus: Corpus) -> str:
    """Return the digest that the release gave to these tokens."""
    if not corpus.has_examples:
        return corpus.digest
    result = hashlib.sha256()
    for start, end in itertools.pairwise(corpus.bounds):
        result.update(corpus.tokens[start:end].tobytes())
        result.update((corpus.labels[start:end] != IGNORED).tobytes())
    return result.hexdigest()


class ReleasedTokenization(tokenization.Tokenization):
    """Reads tables as text, ignores all other fields of a record, and checks no template."""

    def _read_records(self, source: Source) -> Iterator[tuple[str, Record]] | None:
        return records.read_records(source) if source.suffix in SUFFIXES[1:] else None

    def _interpret(
        self, value: Record | TextBlock
    ) -> tuple[str, TextBlock | Labelled | None, list[Finding]]:
        if isinstance(value, TextBlock):
            return TEXT, value, []
        if self.text_field or all(value.get(k) is None for k in (*TURN_KEYS, "instruction")):
            return TEXT, self._document(value, self.text_field or "text"), []
        tools = _parse_if_json(value.get("tools") or None, "`tools`")
        return CHAT, self._released_chat.encode(as_messages(value), tools or None), []

    def _delimit(self, block: TextBlock, ids: list[int]) -> list[int]:
        end = [self.separator] if block.last and self.separator is not None else []
        return (self._prefix if block.first else []) + ids + end

    @cached_property
    def _released_chat(self) -> "ReleasedChatEncoder":
        return ReleasedChatEncoder(self.tokenizer)


def as_messages(record: Record) -> Messages:
    """Convert a record in any supported format to a list of `role` and `content` messages."""
    if key := next((key for key in TURN_KEYS if record.get(key) is not None), None):
        if not isinstance(record[key], list):
            raise BadRecord(f"`{key}` must be a list of turns")
        messages = [
            _parse_turn(turn, f"{key}[{number}]") for number, turn in enumerate(record[key])
        ]
    else:  # Alpaca
        parts = [text_of(record, key) for key in _PROMPT_KEYS if record.get(key)]
        answer = text_of(record, "response" if "response" in record else "output")
        messages = [
            *_history(record),
            _message("user", "\n\n".join(parts)),
            _message("assistant", answer),
        ]
    if record.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _message("system", text_of(record, "system")))
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRecord("the conversation has no answer to train on: it has no assistant turn")
    return messages


def _parse_if_json(value: Any, what: str) -> Any:
    """Parse a string as JSON. Nested JSON is often saved as text, but templates expect values."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadRecord(f"{what} is text, but not JSON: {error}") from error


def _history(record: Record) -> Messages:
    match pairs := record.get("history") or []:
        case list() if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            roles = ("user", "assistant")
            return [
                _parse_turn(_message(role, content), "history")
                for pair in pairs
                for role, content in zip(roles, pair, strict=True)
            ]
    raise BadRecord("`history` must be a list of pairs: a question and its answer")


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _parse_turn(turn: Any, where: str) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadRecord(f"{where} must be an object with a role and content")
    turn = {key: value for key, value in turn.items() if value is not None}  # Parquet adds nulls
    role_key, content_key = ("from", "value") if "from" in turn else ("role", "content")
    parts = turn.get(content_key)
    if isinstance(parts, list) and all(isinstance(p, dict) and "text" in p for p in parts):
        turn[content_key] = "".join(text_of(part, "text") for part in parts)
    try:
        role = text_of(turn, role_key).strip()
        content = (
            "" if "tool_calls" in turn and content_key not in turn else text_of(turn, content_key)
        )
    except BadRecord as error:
        raise BadRecord(f"in {where}, {error}") from error
    if role.lower() not in _ROLES:
        raise BadRecord(f"{where} has the role {role!r}, not one of {', '.join(_ROLES)}")
    for call in turn.get("tool_calls") or ():
        if isinstance(call, dict) and "arguments" in (function := call.get("function") or call):
            function["arguments"] = _parse_if_json(
                function["arguments"] or {}, f"{where}'s arguments"
            )
    others = {key: value for key, value in turn.items() if key not in (role_key, content_key)}
    return others | _message(_ROLES[role.lower()], content)


class ReleasedChatEncoder:
    """Finds answers by the template's generation blocks, or else by replacing each in turn."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._has_generation_tags = bool(_GENERATION_TAG.search(tokenizer.get_chat_template()))
        special = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        ends = "|".join(map(re.escape, sorted(filter(str.strip, special), key=len, reverse=True)))
        self._turn_end = re.compile(rf"\s*(?:{ends})|\s*" if ends else r"\s*")

    def encode(self, messages: Messages, tools: Any) -> Labelled:
        ids, loss_mask = self._encode(messages, tools)
        return Labelled(ids, np.where(loss_mask, ids, IGNORED))

    def _encode(self, messages: Messages, tools: Any) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the token ids, and a loss mask that is true for the tokens of answers."""
        if self._has_generation_tags:
            encoded_chat = self._apply(messages, tools, return_assistant_tokens_mask=True)
            return np.array(encoded_chat["input_ids"]), np.array(
                encoded_chat["assistant_masks"], bool
            )
        text = self._apply(messages, tools, tokenize=False)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        loss_mask = np.zeros(len(starts), bool)
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                first, last = self._answer_span(text, messages, number, tools)
                # Some tokenizers give a whitespace token an empty span.
                loss_mask |= (ends > first) & ((starts < last) | (ends == last))
        return np.array(encoded["input_ids"]), loss_mask

    def _answer_span(
        self, text: str, messages: Messages, number: int, tools: Any
    ) -> tuple[int, int]:
        """Return the character span of the answer `messages[number]` in the rendered `text`.

        The span is where the text would differ with another answer, which works with any template.
        It includes the end-of-turn token, or the model would never learn to stop.
        """
        other = [*messages[:number], _message("assistant", _PLACEHOLDER), *messages[number + 1 :]]
        changed = self._apply(other, tools, tokenize=False)
        if _PLACEHOLDER not in changed:
            raise BadRecord("the chat template omits the assistant's turn")
        first = common_prefix_length(text, changed)
        after = common_prefix_length(text[first:][::-1], changed[first:][::-1])
        # Include whatever the model must generate after the prompt, such as <think>.
        prompt = (
            self._apply(messages[:number], tools, tokenize=False, add_generation_prompt=True)
            if number
            else ""
        )
        if prompt and text.startswith(prompt):
            first = min(first, len(prompt))
        # The end-of-turn text is what follows the answer when it is the last message.
        ending = self._apply(other[: number + 1], tools, tokenize=False).rpartition(_PLACEHOLDER)[2]
        last = len(text) - after
        closing = ending[: common_prefix_length(ending, text[last:])]
        if (eos := self._tokenizer.eos_token) and eos in closing:
            return first, last + closing.index(eos) + len(eos)
        end = self._turn_end.match(text, last)
        assert end
        return first, end.end()

    def _apply(self, messages: Messages, tools: Any, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, tools=tools, **options)
        except Exception as error:  # a template can raise anything
            raise BadRecord(f"the chat template fails: {error}") from error
