"""Parse a record as a conversation: OpenAI's, ShareGPT's, Alpaca's, or a prompt and completion."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.text.findings import BadRecord, Finding

Message = dict[str, Any]
Messages = list[Message]

TURN_KEYS = ("messages", "conversations", "conversation")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers treats them alike
_PROMPT_KEYS = ("instruction", "input", "context")  # the last is Dolly's
_SYSTEM_KEYS = ("system", "system_prompt")
_CONTEXT_KEYS = (*_SYSTEM_KEYS, "tools", "functions", "documents", "chat_template_kwargs")
_ALPACA_KEYS = (*_PROMPT_KEYS, "output", "response", "history")
KEYS = (*TURN_KEYS, *_ALPACA_KEYS, "prompt", "completion", *_CONTEXT_KEYS)

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "ipython",
}
_WEIGHT_KEYS = ("weight", "train", "loss")  # OpenAI's, Axolotl's and ms-swift's
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # Llama's, LangChain's, Anthropic's
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
# NumPy prints a list's objects with no comma between them. The first group skips strings.
_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}(?=\s+\{)""")
_PART_TYPE = re.compile("(input_)?(text|image|video|audio)(_url)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_THOUGHT_AND_CALL = re.compile(r"\s*(<think>.*?</think>\s*)?(.*)", re.DOTALL)


@dataclass
class Conversation:
    """What a chat template is given, and which of the assistant's messages to train on."""

    messages: Messages
    answers: list[int]  # indices of messages
    variables: dict[str, Any] = field(default_factory=dict)  # tools, documents and others
    used_keys: tuple[str, ...] = ()  # of the record
    findings: list[Finding] = field(default_factory=list)


def is_conversation(record: Record) -> bool:
    if any(record.get(key) not in (None, "") for key in TURN_KEYS):
        return True
    return record.get("instruction") is not None or (
        not record.get("text") and any(map(is_turns, _prompt_and_completion(record)))
    )


def parse(record: Record) -> Conversation:
    """Convert a record in any supported format to `role` and `content` messages."""
    prompt_turns: list[tuple[str, Any]] = []  # context, even where the assistant speaks
    used: tuple[str, ...]
    if key := next((key for key in TURN_KEYS if record.get(key) not in (None, "")), None):
        used, turns = (key,), _turns(record, key)
    elif record.get("instruction") is not None:
        used, turns = _ALPACA_KEYS, _alpaca_turns(record)
    else:
        used, prompt_turns = ("prompt", "completion"), _turns_or_text(record, "prompt", "user")
        turns = [*prompt_turns, *_turns_or_text(record, "completion", "assistant")]

    parsed = Conversation([], [], _variables(record), (*used, *_CONTEXT_KEYS))
    messages = [_parse_turn(turn, where, parsed.findings) for where, turn in turns]
    if system := next((text_of(record, key) for key in _SYSTEM_KEYS if record.get(key)), None):
        first = messages[0] if messages else {}
        if first.get("role") != "system" or not isinstance(first["content"], str):
            parsed.messages.append(_message("system", system))
        elif system not in first["content"]:
            first["content"] = f"{system}\n\n{first['content']}"
    for number, message in enumerate(messages):
        is_trained = _is_trained(message, parsed.findings)
        if message["role"] == "assistant" and is_trained and number >= len(prompt_turns):
            parsed.answers.append(len(parsed.messages))
        parsed.messages.append(message)
    return parsed


def text_of(record: Record, key: str) -> str:
    """Return a field of the record, which must be valid text."""
    if key not in record:
        raise BadRecord(f"there is no `{key}`, only {', '.join(map(repr, record)) or 'nothing'}")
    if not isinstance(text := record[key], str):
        raise BadRecord(
            f"`{key}` must be text, not {'null' if text is None else type(text).__name__}"
        )
    check_text(text, f"`{key}`")
    return text


def check_text(text: str, what: str) -> None:
    """Raise BadRecord for text that JSON can hold, but UTF-8 can't."""
    if not text.isascii() and (surrogate := _SURROGATE.search(text)):
        raise BadRecord(f"{what} has \\u{ord(surrogate[0]):x}, which is an unpaired surrogate")


def has_parts(message: Message) -> bool:
    """Return whether a message's content is a list of parts. A tool's result may be any list."""
    if not isinstance(content := message["content"], list):
        return False
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    are_parts = kinds and all(_PART_TYPE.fullmatch(str(kind)) for kind in kinds)
    return bool(are_parts) or message["role"] not in ("tool", "ipython")


def function_of(entry: Any) -> Any:
    """Return the part of a tool or a tool call that has its name. OpenAI's format nests it."""
    return (entry.get("function") or entry) if isinstance(entry, dict) else {}


def _structured(value: Any, what: str) -> Any:
    """Parse a list or an object that was saved as text: as JSON, or as pandas writes it in CSV."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_MISSING_COMMA.sub(lambda found: found[1] or "},", value))
        raise BadRecord(f"{what} is text, but not JSON: {error}") from error


def list_of(record: Record, key: str) -> list[Any]:
    value = _structured(record.get(key) or [], f"`{key}`") or []
    if not isinstance(value, list):
        raise BadRecord(f"`{key}` must be a list")
    return value


def _prompt_and_completion(record: Record) -> tuple[Any, Any]:
    return record.get("prompt"), record.get("completion")


def is_turns(value: Any) -> bool:
    if isinstance(value, str) and _LIST_OF_OBJECTS.fullmatch(value):
        keys = set(re.findall(r"""["'](role|content|from|value)["']:""", value))
        return keys >= {"role", "content"} or keys >= {"from", "value"}
    return isinstance(value, list)


def _turns(record: Record, key: str) -> list[tuple[str, Any]]:
    """Return each turn with its name for messages."""
    return [(f"{key}[{number}]", turn) for number, turn in enumerate(list_of(record, key))]


def _turns_or_text(record: Record, key: str, role: str) -> list[tuple[str, Any]]:
    if is_turns(record.get(key)):
        return _turns(record, key)
    return [(key, _message(role, text_of(record, key)))]


def _alpaca_turns(record: Record) -> list[tuple[str, Any]]:
    history = list_of(record, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("`history` must be a list of pairs: a question and its answer")
    question = "\n\n".join(text_of(record, key) for key in _PROMPT_KEYS if record.get(key))
    has_response = record.get("response") or (record.get("output") is None and "response" in record)
    answer = text_of(record, "response" if has_response else "output")
    return [
        ("history", _message(role, content))
        for pair in [*history, (question, answer)]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _variables(record: Record) -> dict[str, Any]:
    arguments = _structured(record.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
    if not isinstance(arguments, dict):
        raise BadRecord("`chat_template_kwargs` must be an object")
    given = record | {key: value for key, value in arguments.items() if value}
    functions = [{"type": "function", "function": f} for f in list_of(given, "functions")]
    tools = [_parse_entry(tool, "a tool") for tool in list_of(given, "tools") + functions]
    lists = {"tools": tools or None, "documents": list_of(given, "documents") or None}
    return {name: value for name, value in (arguments | lists).items() if value is not None}


def _parse_entry(entry: Any, what: str) -> dict[str, Any]:
    """Parse a tool or a tool call. It or its `function` may have been saved as text."""
    entry = _structured(entry, what)
    if isinstance(entry, dict) and entry.get("function"):
        entry = entry | {"function": _structured(entry["function"], what)}
    if not (isinstance(entry, dict) and isinstance(function_of(entry), dict)):
        raise BadRecord(f"{what} must be an object")
    return entry


def _message(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _parse_turn(turn: Any, where: str, findings: list[Finding]) -> Message:
    if not isinstance(turn, dict):
        raise BadRecord(f"{where} must be an object with a role and content")
    message = {key: value for key, value in turn.items() if value is not None}
    role_key, content_key = ("from", "value") if "from" in message else ("role", "content")
    try:
        role = text_of(message, role_key).strip()
        if role.lower() in ("function_call", "tool_call"):
            message |= _parse_sharegpt_calls(message.get(content_key), content_key)
        if calls := _parse_calls(message):
            message["tool_calls"] = calls
        if calls or any(message.get(key) for key in REASONING_KEYS):
            message.setdefault(content_key, "")
        is_result = _ROLES.get(role.lower()) in ("tool", "ipython") and content_key in message
        if not (is_result or isinstance(message.get(content_key), list)):
            text_of(message, content_key)
    except BadRecord as error:
        raise BadRecord(f"in {where}, {error}") from error
    if role.lower() not in _ROLES:
        problem = f"have the role {role[:40]!r}, whose turns are not trained on"
        findings.append(Finding("UnknownRole", problem, "An answer's role must be `assistant`."))
    del message[role_key]
    content = message.pop(content_key)
    return _message(_ROLES.get(role.lower(), role), content) | message


def _parse_sharegpt_calls(value: Any, content_key: str) -> Message:
    """Parse a turn whose content is a call or a list of them, after any reasoning."""
    thought = ""
    if isinstance(value, str) and (parts := _THOUGHT_AND_CALL.match(value)):
        thought, value = parts[1] or "", _structured(parts[2], "the call")
    calls = value if isinstance(value, list) else [value]
    wrapped = [{"type": "function", "function": function_of(call)} for call in calls]
    return {content_key: thought, "tool_calls": wrapped}


def _parse_calls(message: Message) -> list[Any]:
    """Remove a message's calls in any form, and return them as a list."""
    calls = list_of(message, "tool_calls")
    message.pop("tool_calls", None)
    if older := message.pop("function_call", None):  # OpenAI's earlier format
        calls = [*calls, {"type": "function", "function": _structured(older, "`function_call`")}]
    return [_parse_call(_parse_entry(call, "a tool call")) for call in calls]


def _parse_call(call: Message) -> Message:
    """Give a call's arguments the name that templates read."""
    function = dict(function_of(call))
    key = next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    others = {k for k, v in function.items() if v} - {"name", "id", "type", "index"}
    if not function.get("name") or (others and not key):
        raise BadRecord("a tool call must have a `name`, and its arguments in `arguments`")
    if key:
        function["arguments"] = function.pop(key)
    return call | {"function": function} if call.get("function") else function


def _is_trained(message: Message, findings: list[Finding]) -> bool:
    weights = [message[key] for key in _WEIGHT_KEYS if key in message]
    if any(weight not in (0, 1, "0", "1") for weight in weights):
        problem = "have a turn whose weight is neither 0 nor 1, and counts as 1"
        findings.append(Finding("FieldsIgnored", problem))
    return not any(weight in (0, "0") for weight in weights)
