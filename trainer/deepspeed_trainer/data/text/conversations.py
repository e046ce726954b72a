"""Conversations in their three usual shapes, and which of their tokens are answers."""

import json
import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.data.records import Record

Messages = list[dict[str, Any]]

_LISTS = ("messages", "conversations", "conversation")
_QUESTION = ("instruction", "input", "context")  # the last is Dolly's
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
_MARKS_ANSWERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STAND_IN = "\ue000"  # a character that no answer begins or ends with


class BadRecord(Exception):
    pass


def is_conversation(record: Record) -> bool:
    return any(record.get(key) is not None for key in (*_LISTS, "instruction"))


def as_messages(record: Record) -> Messages:
    if key := next((key for key in _LISTS if record.get(key) is not None), None):
        if not isinstance(record[key], list):
            raise BadRecord(f"`{key}` must be a list of turns")
        messages = [_turn(turn, f"{key}[{number}]") for number, turn in enumerate(record[key])]
    else:  # Alpaca
        parts = [text_of(record, key) for key in _QUESTION if record.get(key)]
        answer = text_of(record, "response" if "response" in record else "output")
        messages = [
            *_history(record),
            _said("user", "\n\n".join(parts)),
            _said("assistant", answer),
        ]
    if record.get("system") and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, _said("system", text_of(record, "system")))
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRecord("the conversation has no answer to learn: no turn is the assistant's")
    return messages


def text_of(record: Record, key: str) -> str:
    if key not in record:
        raise BadRecord(f"there is no `{key}`, only {', '.join(map(repr, record)) or 'nothing'}")
    if not isinstance(text := record[key], str):
        raise BadRecord(
            f"`{key}` must be text, not {'null' if text is None else type(text).__name__}"
        )
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise BadRecord(f"`{key}` has \\u{ord(half[0]):x}, which is half of a character")
    return text


def tools_of(record: Record) -> list[Any] | None:
    tools = _unquoted(record.get("tools") or None, "`tools`")
    if not isinstance(tools, list | None):
        raise BadRecord("`tools` must be a list")
    return tools or None


def _unquoted(value: Any, what: str) -> Any:
    """JSON inside JSON is often saved as text, and templates expect the value."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadRecord(f"{what} is text, but not JSON: {error}") from error


def _history(record: Record) -> Messages:
    match pairs := record.get("history") or []:
        case list() if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            roles = ("user", "assistant")
            return [
                _turn(_said(*said), "history")
                for pair in pairs
                for said in zip(roles, pair, strict=True)
            ]
    raise BadRecord("`history` must be a list of pairs: a question and its answer")


def _said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _turn(turn: Any, where: str) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadRecord(f"{where} must be an object with a role and content")
    turn = {key: value for key, value in turn.items() if value is not None}  # Parquet fills gaps
    speaker, said = ("from", "value") if "from" in turn else ("role", "content")
    parts = turn.get(said)
    if isinstance(parts, list) and all(isinstance(p, dict) and "text" in p for p in parts):
        turn[said] = "".join(text_of(part, "text") for part in parts)
    try:
        role = text_of(turn, speaker).strip()
        content = "" if "tool_calls" in turn and said not in turn else text_of(turn, said)
    except BadRecord as error:
        raise BadRecord(f"in {where}, {error}") from error
    if role.lower() not in _ROLES:
        raise BadRecord(f"{where} has the role {role!r}, not one of {', '.join(_ROLES)}")
    for call in turn.get("tool_calls") or ():
        if isinstance(call, dict) and "arguments" in (function := call.get("function") or call):
            function["arguments"] = _unquoted(function["arguments"] or {}, f"{where}'s arguments")
    others = {key: value for key, value in turn.items() if key not in (speaker, said)}
    return others | _said(_ROLES[role.lower()], content)


def _common_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are no paths)


class Chat:
    """Tokenizes through a chat template, just as the model will be prompted."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._marked = bool(_MARKS_ANSWERS.search(tokenizer.get_chat_template()))
        special = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        ends = "|".join(map(re.escape, sorted(filter(str.strip, special), key=len, reverse=True)))
        self._turn_end = re.compile(rf"\s*(?:{ends})|\s*" if ends else r"\s*")

    def encode(self, messages: Messages, tools: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The tokens, and whether each is part of an answer."""
        if self._marked:
            marked = self._apply(messages, tools, return_assistant_tokens_mask=True)
            return np.array(marked["input_ids"]), np.array(marked["assistant_masks"], bool)
        text = self._apply(messages, tools, tokenize=False)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        learnt = np.zeros(len(starts), bool)
        for number, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                first, last = self._answer(text, messages, number, tools)
                # Some tokenizers give a token of spaces no width.
                learnt |= (ends > first) & ((starts < last) | (ends == last))
        return np.array(encoded["input_ids"]), learnt

    def _answer(self, text: str, messages: Messages, number: int, tools: Any) -> tuple[int, int]:
        """It lies where the text would differ with another answer, whatever the template does to
        it. The token that ends the turn is learnt too, or the model would never stop."""
        other = [*messages[:number], _said("assistant", _STAND_IN), *messages[number + 1 :]]
        changed = self._apply(other, tools, tokenize=False)
        if _STAND_IN not in changed:
            raise BadRecord("the chat template leaves out the assistant's turn")
        first = _common_start(text, changed)
        after = _common_start(text[first:][::-1], changed[first:][::-1])
        # It also has whatever the model must write after the prompt, such as a <think>.
        prompt = (
            self._apply(messages[:number], tools, tokenize=False, add_generation_prompt=True)
            if number
            else ""
        )
        if prompt and text.startswith(prompt):
            first = min(first, len(prompt))
        # The turn's closing is what follows the answer where the conversation ends with it.
        ending = self._apply(other[: number + 1], tools, tokenize=False).rpartition(_STAND_IN)[2]
        last = len(text) - after
        closing = ending[: _common_start(ending, text[last:])]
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
