"""Read records that judge answers, in the formats of TRL and LLaMA-Factory."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.text import conversations, record_fields
from deepspeed_trainer.data.text.conversations import TURN_KEYS, is_turns, list_of, text_of
from deepspeed_trainer.data.text.corpus import CHAT, COMPLETION, Chunk
from deepspeed_trainer.data.text.findings import BadRecord, Finding, refuse_losses
from deepspeed_trainer.data.text.labels import IGNORED, Labelled
from deepspeed_trainer.data.text.tokenization import Item, TextBlock, Tokenization

_SIDES = ("chosen", "rejected")
_LABEL_KEYS = ("label", "kto_tag")
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# What becomes part of an answer's `prompt` or `completion`, or of its value.
_READ_KEYS = (*_SIDES, *_LABEL_KEYS, *TURN_KEYS, "instruction", "input", "context", "history")
_START_OF_WORD = re.compile(r" \w{0,24}\Z")  # a prompt that ended in it would split a token

_NO_PROMPT = "there is no prompt: `chosen` and `rejected` must follow one, or begin with the same"
_SAME = Finding("RecordsSkipped", "are skipped, because their two answers are the same")
_MARGIN = Finding("FieldsIgnored", "have a field `margin`, which only a reward model reads")


@dataclass(frozen=True, kw_only=True)
class PairTokenization(Tokenization):
    """Makes two examples of each record: its chosen answer, and then its rejected one."""

    def encode(self, items: Iterable[Item]) -> Chunk:
        chunk = Chunk()
        for item in items:
            try:
                if isinstance(item.value, TextBlock):
                    raise BadRecord("this is plain text, and the objective needs judged answers")
                answers, values, findings = self._answers(item.value)
                kind, examples = self._examples(answers, findings)
                if not self.allow_dropped:
                    refuse_losses(findings, self.workload)
            except BadRecord as error:
                raise item.source.error(str(error), item.location) from error
            where = item.source.where(item.location)
            chunk.summary.kinds.setdefault(kind, where)
            chunk.summary.records += 1
            chunk.summary.findings.add(dict.fromkeys(findings), where)
            if examples:
                chunk.add_examples(examples, self.length, values)
        return chunk

    def _answers(self, record: Record) -> tuple[list[Record], list[float], list[Finding]]:
        """Return each answer as a prompt and its completion, a value for each, and any findings."""
        answers, findings = _pair(record)
        return answers, [], [*findings, _MARGIN] if record.get("margin") else findings

    def _examples(
        self, answers: list[Record], findings: list[Finding]
    ) -> tuple[str, list[Labelled]]:
        """Return the answers' kind and their tokens, unless they are skipped. Add to `findings`."""
        kind = CHAT if isinstance(answers[0]["completion"], list) else COMPLETION
        if len(answers) == 2 and answers[0] == answers[1]:
            findings.append(_SAME)
            return kind, []
        examples = []
        for answer in answers:
            example, found = self._encode_answer(answer, is_chat=kind == CHAT)
            findings += found
            if not example:
                return kind, []
            examples.append(example)
        return kind, examples

    def _encode_answer(
        self, answer: Record, is_chat: bool
    ) -> tuple[Labelled | None, list[Finding]]:
        return self._conversation(answer) if is_chat else self._completion(answer)


@dataclass(frozen=True, kw_only=True)
class UnpairedTokenization(PairTokenization):
    """Makes an example of each answer, with the value 1 if it is desirable, and otherwise 0."""

    def _answers(self, record: Record) -> tuple[list[Record], list[float], list[Finding]]:
        if record_fields.is_pair(record):
            answers, _, findings = super()._answers(record)
            return answers, [1, 0], findings
        label = _label(record)
        if _has_own_turns(record):
            messages = conversations.parse(record).messages
            if not messages or messages[-1]["role"] != "assistant":
                raise BadRecord(
                    "the last turn must be the assistant's answer that the label judges"
                )
            return [_answer(record, messages[:-1], messages[-1:])], [label], []
        prompt, completion = record.get("prompt"), record.get("completion")
        if is_turns(prompt) or is_turns(completion):
            prompt, completion = _turns(record, "prompt", "user"), _turns(record, "completion")
        else:
            prompt, completion = text_of(record, "prompt"), text_of(record, "completion")
        if not prompt:
            raise BadRecord("there is no prompt for the `completion` that the label judges")
        return [_answer(record, prompt, completion)], [label], []


@dataclass(frozen=True, kw_only=True)
class ScoredTokenization(PairTokenization):
    """Tokenizes each side of a pair as a reward model is given it. Its value is the `margin`.

    Only the token that is scored has a target: as in transformers, the last that is not padding.
    An example that is too long for that token is therefore dropped, and never truncated.
    """

    pad_token_id: int | None

    def _answers(self, record: Record) -> tuple[list[Record], list[float], list[Finding]]:
        answers, findings = _pair(record)
        try:
            margin = float(record.get("margin") or 0)
        except (TypeError, ValueError):
            margin = math.nan
        if not math.isfinite(margin):
            raise BadRecord("`margin` must be a number")
        return answers, [margin, margin], findings

    def _encode_answer(
        self, answer: Record, is_chat: bool
    ) -> tuple[Labelled | None, list[Finding]]:
        example, findings = super()._encode_answer(answer, is_chat)
        if not example:
            return None, findings
        if is_chat:
            conversation = record_fields.without_media(conversations.parse(answer))
            ids = self._chat.encode_whole(conversation)
        else:
            eos = self.tokenizer.eos_token or ""
            text = (answer["prompt"] + answer["completion"]).removesuffix(eos) + eos
            ids = self.tokenizer(text, verbose=False)["input_ids"]
        while len(ids) > 1 and ids[-1] == self.pad_token_id:
            ids.pop()
        tokens = np.array([*ids, ids[-1]], np.int32)  # the last is a target, and not an input
        labels = np.full_like(tokens, IGNORED)
        labels[-1] = tokens[-1]
        return Labelled(tokens, labels), [f for f in findings if f.reason != "NoStopToken"]


def _pair(record: Record) -> tuple[list[Record], list[Finding]]:
    """Return a pair's two answers, and findings about the fields that they leave out."""
    for side in _SIDES:
        if record.get(side) is None:
            fields = ", ".join(map(repr, record)) or "nothing"
            raise BadRecord(f"the objective needs pairs, but there is no `{side}`, only {fields}")
    parts = (record.get(key) for key in ("prompt", *_SIDES))
    if not (_has_own_turns(record) or any(isinstance(p, dict) or is_turns(p) for p in parts)):
        prompt, *completions = _split_texts(record)
        return [_answer(record, prompt, completion) for completion in completions], []

    chosen, rejected = (_turns(record, side) for side in _SIDES)
    findings = []
    if _repeats_prompt(record, chosen, rejected):
        shared = min(_shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        if not shared:
            raise BadRecord(_NO_PROMPT)
        turns, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if not is_turns(record.get("prompt")):
            messages = conversations.parse({"messages": turns}).messages
            texts = [str(message["content"]) for message in messages]
            findings = list(record_fields.ignored_text({"prompt": record.get("prompt")}, (), texts))
    else:
        turns = _prompt_turns(record)
    return [_answer(record, turns, completion) for completion in (chosen, rejected)], findings


def _split_texts(record: Record) -> tuple[str, str, str]:
    """Return the prompt and the two completions. With no prompt, it is what both begin with."""
    chosen, rejected = (text_of(record, side) for side in _SIDES)
    if record.get("prompt"):
        return text_of(record, "prompt"), chosen, rejected
    prompt = _START_OF_WORD.sub("", chosen[: _shared_length(chosen, rejected)])
    if not prompt:
        raise BadRecord(_NO_PROMPT)
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def _repeats_prompt(record: Record, chosen: list[Any], rejected: list[Any]) -> bool:
    """Return whether both sides are complete conversations, and not only their answers."""
    if is_turns(record.get("prompt")):
        prompt = list_of(record, "prompt")
        return chosen[: len(prompt)] == prompt == rejected[: len(prompt)]
    first = conversations.parse({"messages": chosen[:1]}).messages[0]
    return bool(first["role"] != "assistant")


def _prompt_turns(record: Record) -> list[Any]:
    """Return the turns that come before both answers."""
    if not _has_own_turns(record):
        return _turns(record, "prompt", "user")
    if not any(record.get(key) for key in TURN_KEYS):
        return conversations.parse(record | {"output": "", "response": None}).messages[:-1]
    turns = conversations.parse(record).messages
    if not turns or turns[-1]["role"] == "assistant":
        raise BadRecord("the conversation must end before the answers in `chosen` and `rejected`")
    return turns


def _has_own_turns(record: Record) -> bool:
    """Return whether the record is in OpenAI's, ShareGPT's or Alpaca's format."""
    return any(record.get(key) for key in TURN_KEYS) or record.get("instruction") is not None


def _turns(record: Record, key: str, role: str = "assistant") -> list[Any]:
    """Return a field as turns. It may hold a list of them, a single one, or the text of one."""
    if isinstance(value := record.get(key), dict):
        return [value]
    if not is_turns(value):
        return [{"role": role, "content": text_of(record, key)}]
    if not (turns := list_of(record, key)):
        raise BadRecord(f"`{key}` has no turns")
    return turns


def _shared_length(first: Any, second: Any) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


def _answer(record: Record, prompt: Any, completion: Any) -> Record:
    others = {key: value for key, value in record.items() if key not in _READ_KEYS}
    return others | {"prompt": prompt, "completion": completion}


def _label(record: Record) -> bool:
    key = next((key for key in _LABEL_KEYS if record.get(key) is not None), None)
    if key is None:
        raise BadRecord("kto needs a `label` or a `kto_tag`, or else `chosen` and `rejected`")
    if (label := _LABELS.get(str(record[key]).strip().lower())) is None:
        raise BadRecord(f"`{key}` must be true or false")
    return label
