"""Render a conversation, and find where the template put each of its parts, or that it dropped one.

A second rendering has a marker at the end of each part. That works with any template, whatever
it reorders, escapes or trims.
"""

import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

from deepspeed_trainer.data.text.conversations import (
    REASONING_KEYS,
    Conversation,
    Message,
    Messages,
    function_of,
)
from deepspeed_trainer.data.text.findings import BadRecord, Finding
from deepspeed_trainer.data.text.layouts import Layouts
from deepspeed_trainer.data.text.template import ChatTemplate, common_prefix_length

_MARKER = re.compile(r"!8163(\d+)!")  # it survives escaping and case, and keeps keys in order
_TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")

CONTENT, REASONING, CALL, ARGUMENT = "text", "reasoning", "tool calls", "arguments of tool calls"
# Fields of a turn that only some templates read.
_OTHER_KEYS = ("tools", "functions", "function_calls", "tool_responses", "tool_plan")
_CONTENT_NAMES = {
    "system": "a system prompt",
    "developer": "a developer prompt",
    "tool": "results of tools",
    "user": "text of the user",
    "assistant": "text of the assistant",
}
_EARLIER_REASONING = Finding(
    "ReasoningDropped",
    "have reasoning in earlier turns, which the chat template drops, as it does at inference",
    "To train on it, make each turn the last one of a record.",
)
_NAMELESS_CALLS = Finding(
    "PartsDropped",
    "have tool calls of which the chat template renders the arguments, but not the tool's name",
    "The model can't then learn to choose among tools.",
)


@dataclass(frozen=True)
class Part:
    """A piece of a conversation that must reach the model."""

    kind: str
    message: int  # -1 for a tool or a document
    text: str = ""  # if it should appear as it is


class Rendering:
    """A conversation's text, and the position in it at which each part ends."""

    def __init__(
        self, template: ChatTemplate, conversation: Conversation, layouts: Layouts
    ) -> None:
        self._template = template
        self.conversation = conversation
        self.text = template.render(conversation.messages, conversation.variables)
        marking = _Marking(conversation)
        self.parts = marking.parts
        shape = tuple((part.kind, part.message, self._role(part)) for part in self.parts)
        texts = [part.text.strip() for part in self.parts]
        self.ends = layouts.match(shape, self.text, texts)
        if not self.ends:
            self.ends = self._find_ends(marking, range(len(self.parts)))
            layouts.remember(shape, self.text, texts, self.ends)

    def ends_of(self, message: int, *kinds: str) -> list[int]:
        """Return where a message's parts end: those of the given kinds, or all."""
        return [
            end
            for number, end in self.ends.items()
            if (part := self.parts[number]).message == message and (not kinds or part.kind in kinds)
        ]

    def prompt_end(self, message: int) -> tuple[int, str]:
        """Return where the prompt of an answer ends, and the end of it that the text lacks.

        A template may render earlier turns differently once more follow, and may begin the answer
        in the prompt, for example with <think>.
        """
        messages, variables = self.conversation.messages[:message], self.conversation.variables
        limit = min(self.ends_of(message))
        try:
            prompt = self._template.render(messages, variables, as_prompt=True)
        except BadRecord:  # the conversation begins with this answer, or the template needs more
            return self._header_end(message) or self._text_start(message), ""
        if self.text.startswith(prompt):
            return min(len(prompt), limit), ""
        prompt, ends = _Marking(self.conversation).render(self._template, message, as_prompt=True)
        shared = [number for number in ends if self.ends.get(number, limit + 1) <= limit]
        last = max(shared, key=ends.__getitem__, default=None)
        position, header = (0, prompt) if last is None else (self.ends[last], prompt[ends[last] :])
        common = header[: common_prefix_length(header, self.text[position:limit])]
        if common != header and messages[-1]["role"] == "assistant":  # it was closed as a last one
            return self._header_end(message) or position, ""
        if common != header:  # two different tags may begin alike
            common = re.sub(r"<[^<>]*$|\[[^][]*$", "", common)
        return position + len(common), header[len(common) :]

    def header(self, message: int) -> tuple[int, str] | None:
        """Return the position and the text between the turn before an answer and its own text.

        Return None unless the answer is one text, rendered as it is.
        """
        own = [number for number, part in enumerate(self.parts) if part.message == message]
        before = self.ends_of(message - 1)
        if not (message and before and len(own) == 1 and own[0] in self.ends):
            return None
        text, end = self.parts[own[0]].text.strip(), self.ends[own[0]]
        if not (text and self.text.endswith(text, max(before), end)):
            return None
        return max(before), self.text[max(before) : end - len(text)]

    def _header_end(self, message: int) -> int | None:
        """Find the generation prompt before an answer, or as much of it as is there."""
        limit = min(self.ends_of(message))
        start = max((end for end in self.ends.values() if end < limit), default=0)
        header = self._template.generation_prompt
        while header.strip():
            if (found := self.text.find(header, start, limit)) >= 0:
                return found + len(header)
            header = header[: max(0, header.rfind("<"))]
        return None

    def _text_start(self, message: int) -> int:
        end, number = min((e, n) for n, e in self.ends.items() if self.parts[n].message == message)
        return max(0, end - len(self.parts[number].text.strip()))

    def findings(self) -> Iterator[Finding]:
        """Yield a finding for each part that the template dropped, whole or partly."""
        for number, part in enumerate(self.parts):
            kind = part.kind
            if number in self.ends:
                if self._is_complete(part, self.ends[number]):
                    continue
                if self._role(part) == "assistant" and _TAG.search(part.text):
                    kind = REASONING
            elif (kind == CONTENT and not part.text) or self._is_in_system_prompt(part):
                continue
            if kind == CALL and number + 1 in self.ends and self.parts[number + 1].kind == ARGUMENT:
                yield _NAMELESS_CALLS
                continue
            if kind == REASONING and self._is_history(part.message):
                yield _EARLIER_REASONING
                continue
            if kind == CONTENT:
                kind = _CONTENT_NAMES.get(self._role(part), f"turns of {self._role(part)[:40]!r}")
            problem = f"have {kind} that the chat template drops"
            remedy = "Set data.chatTemplate to a template that renders this, or change the data."
            yield Finding("PartsDropped", problem, remedy, is_loss=True)

    def _role(self, part: Part) -> str:
        role: str = self.conversation.messages[part.message]["role"]
        return role

    def _is_in_system_prompt(self, part: Part) -> bool:
        """Return whether a tool is described there as well, as in Hermes's format."""
        first = self.conversation.messages[0]
        named = rf"(?<!\w){re.escape(part.text)}(?!\w)"
        is_named = first["role"] == "system" and re.search(named, str(first["content"]))
        return part.kind == "tools" and bool(is_named)

    def _is_history(self, message: int) -> bool:
        later = self.conversation.messages[message + 1 :]
        return any(other["role"] in ("user", "assistant") for other in later)

    def _is_complete(self, part: Part, end: int) -> bool:
        """Return whether all of a part's words are there. Its tags and spacing may differ."""
        if self.text.endswith(part.text.strip(), 0, end):
            return True
        is_answer = part.message >= 0 and self._role(part) == "assistant"
        before = (e for n, e in self.ends.items() if self.parts[n].message < part.message)
        start = max((e for e in before if e < end), default=0) if is_answer else 0
        text = self.text[start:end].casefold()
        words = re.findall(r"\w+", _TAG.sub(" ", part.text))
        return all(w.casefold() in text or json.dumps(w)[1:-1].casefold() in text for w in words)

    def _find_ends(self, marking: "_Marking", numbers: range) -> dict[int, int]:
        """Find the marked parts. If a marker made the template take another branch, bisect."""
        text, ends = marking.render(self._template)
        if text == self.text:
            return ends
        if len(numbers) > 1:
            halves = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
            one, other = (self._find_ends(_Marking(self.conversation, h), h) for h in halves)
            return one | other
        end = ends.get(numbers[0], len(text)) if numbers else 0
        before, after = text[:end], text[end:]
        if after and not self.text.startswith(before) and self.text.endswith(after):
            return dict.fromkeys(numbers, len(self.text) - len(after))
        return dict.fromkeys(numbers, common_prefix_length(before, self.text))


class _Marking:
    """A copy of a conversation with a numbered marker at the end of each part."""

    def __init__(self, conversation: Conversation, only: Container[int] | None = None) -> None:
        self._only = only
        self.parts: list[Part] = []
        self._messages: Messages = [
            self._mark_message(number, message)
            for number, message in enumerate(conversation.messages)
        ]
        self._variables = dict(conversation.variables)
        for name in self._variables.keys() & {"tools", "documents"}:
            self._variables[name] = [self._mark_entry(name, e) for e in self._variables[name]]

    def render(
        self, template: ChatTemplate, messages: int | None = None, as_prompt: bool = False
    ) -> tuple[str, dict[int, int]]:
        """Return the text without its markers, and where each marker first was."""
        marked = template.render(self._messages[:messages], self._variables, as_prompt)
        first, *rest = _MARKER.split(marked)
        ends: dict[int, int] = {}
        position = len(first)
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            ends.setdefault(int(number), position)
            position += len(following)
        return first + "".join(rest[1::2]), ends

    def _mark(self, text: str, part: Part, before: str = "") -> str:
        number = len(self.parts)
        self.parts.append(part)
        if self._only is not None and number not in self._only:
            return text
        # The template may trim what follows, or test whether anything follows the reasoning.
        end = len(text.rstrip().removesuffix(before).rstrip())
        return f"{text[:end]}!8163{number}!{text[end:]}"

    def _mark_message(self, number: int, message: Message) -> Message:
        marked = dict(message)
        if key := next((key for key in REASONING_KEYS if message.get(key)), None):
            marked[key] = self._mark_value(message[key], REASONING, number)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._mark_call(number, c) for c in message["tool_calls"]]
        for key in filter(message.get, _OTHER_KEYS):
            marked[key] = self._mark_value(message[key], f"`{key}` in a turn", number)
        if "tool_calls" in message and isinstance(text := message.get("content"), str):
            if text.strip():
                marked["content"] = self._mark(text, Part(CONTENT, number, text), "</think>")
        elif "content" in message:
            marked["content"] = self._mark_value(message["content"], CONTENT, number)
        has_parts = self.parts and self.parts[-1].message == number
        is_empty = not has_parts or self.parts[-1].kind == REASONING
        if is_empty and message["role"] == "assistant":  # its place is still needed
            marker = self._mark("", Part(CONTENT, number))
            is_text = isinstance(message["content"], str)
            marked["content"] = marker if is_text else [{"type": "text", "text": marker}]
        return marked

    def _mark_value(self, value: Any, kind: str, message: int) -> Any:
        """Mark all the text in a value, which may be a list of parts or a tool's result."""
        if isinstance(value, str) and value.strip():
            return self._mark(value, Part(kind, message, value))
        if isinstance(value, list):
            return [self._mark_value(item, kind, message) for item in value]
        if isinstance(value, dict):
            kind = REASONING if value.get("type") == "thinking" else kind
            return {
                key: item if key in ("type", "signature") else self._mark_value(item, kind, message)
                for key, item in value.items()
            }
        return value

    def _mark_call(self, message: int, call: Message) -> Message:
        function = function_of(call)
        marked = function | {"name": self._mark(str(function["name"]), Part(CALL, message))}
        arguments, part = function.get("arguments"), Part(ARGUMENT, message)
        if isinstance(arguments, dict):
            marked["arguments"] = dict(
                (key, self._mark(value, part))
                if isinstance(value, str) and value.strip()
                else (self._mark(str(key), part), value)
                for key, value in arguments.items()
            )
        elif isinstance(arguments, str) and arguments.strip("{} "):
            marked["arguments"] = self._mark(arguments, part)
        return marked if function is call else call | {"function": marked}

    def _mark_entry(self, kind: str, entry: Any) -> Any:
        """Mark a tool's name, or a document's text."""
        if isinstance(entry, str):
            return self._mark(entry, Part(kind, -1))
        inner = function_of(entry)
        keys = ["name", "text", "content", *inner]
        if not (key := next((key for key in keys if isinstance(inner.get(key), str)), None)):
            return entry
        part = Part(kind, -1, inner[key] if kind == "tools" else "")
        marked = inner | {key: self._mark(inner[key], part)}
        return marked if inner is entry else entry | {"function": marked}
