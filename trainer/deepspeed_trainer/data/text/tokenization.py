"""Read data files as text or as examples with answers, and tokenize them a chunk at a time."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deepspeed_trainer.data import records
from deepspeed_trainer.data.records import Record
from deepspeed_trainer.data.sources import Source, bad_data
from deepspeed_trainer.data.text import conversations, record_fields
from deepspeed_trainer.data.text.chat import ChatEncoder
from deepspeed_trainer.data.text.corpus import CHAT, COMPLETION, TEXT, Chunk
from deepspeed_trainer.data.text.findings import BadRecord, Finding, refuse_losses
from deepspeed_trainer.data.text.labels import IGNORED, Answer, Labelled, Labeller
from deepspeed_trainer.data.text.tokenizers import BYTES
from deepspeed_trainer.data.text_files import read_blocks
from dsjob_runtime.rank import records as agent

_TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (".txt", *records.SUFFIXES, *_TABLE_SUFFIXES)
_CONTENT_COLUMNS = ("text", *conversations.TURN_KEYS, "instruction", "prompt", "chosen")

_NO_STOP = Finding(
    "NoStopToken",
    "have answers that no token ends, so the model can't learn to stop",
    "Use a tokenizer with an EOS token, or end the template's turns with one of specialTokens.",
)


class TextBlock(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    first: bool = True  # it begins the document
    last: bool = True  # it ends it


class Item(NamedTuple):
    """A record or a block of a text file, and where it is."""

    source: Source
    location: str | None
    value: Record | TextBlock


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    """The rules by which a workload turns files into tokens."""

    tokenizer: Any
    workload: str
    text_field: str | None
    separator: int | None  # ends each document. Without one, a newline does.
    adds_bos: bool = False  # whether a document begins as the tokenizer begins any text
    length: int = 0  # at which examples are truncated
    eos_token_ids: Sequence[int] = ()
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    allow_dropped: bool = False

    def cache_key(self) -> list[Any]:
        """Return all that the tokens depend on, apart from the files and the code."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        settings = {name: getattr(self, name) for name in self.__dataclass_fields__}
        settings["tokenizer"] = [
            type(tokenizer).__name__,
            rules,
            tokenizer.special_tokens_map,
            tokenizer.chat_template,
            tokenizer.name_or_path == BYTES,
        ]
        return [type(self).__name__, json.dumps(settings, sort_keys=True)]

    def read(self, source: Source) -> Iterator[Item]:
        """Yield a file's records, or its text in blocks."""
        if (rows := self._read_records(source)) is not None:
            return (Item(source, location, record) for location, record in rows)
        blocks = itertools.pairwise(itertools.chain(read_blocks(source), [""]))
        return (
            Item(source, None, TextBlock(block, first=not number, last=not following))
            for number, (block, following) in enumerate(blocks)
        )

    def encode(self, items: Iterable[Item]) -> Chunk:
        """Tokenize records and blocks. Raises JobError for a bad record."""
        chunk = Chunk()
        blocks = []
        for item in items:
            try:
                kind, result, findings = self._interpret(item.value)
                if not self.allow_dropped:
                    refuse_losses(findings, self.workload)
            except BadRecord as error:
                raise item.source.error(str(error), item.location) from error
            where = item.source.where(item.location)
            chunk.summary.kinds.setdefault(kind, where)
            chunk.summary.records += not isinstance(item.value, TextBlock) or item.value.first
            chunk.summary.findings.add(dict.fromkeys(findings), where)
            if isinstance(result, TextBlock):
                blocks.append(result)
            elif result:
                chunk.add_examples([result], self.length)
        for block, ids in zip(blocks, self._encode_blocks(blocks), strict=True):
            chunk.add_text(ids, is_document=block.first and block.last)
        return chunk

    def _read_records(self, source: Source) -> Iterator[tuple[str, Record]] | None:
        if source.suffix in records.SUFFIXES:
            return records.read_records(source)
        if source.suffix not in _TABLE_SUFFIXES:
            return None
        from deepspeed_trainer.data import tables  # pandas is slow to import

        content = [self.text_field] if self.text_field else _CONTENT_COLUMNS
        if (rows := tables.read_rows(source, content)) is None:
            message = (
                f"{source.name} has no column {' or '.join(map(repr, content))}, so all of it is "
                f"trained on as plain text. {self.workload}.data.textField names a column."
            )
            agent.send(agent.Notice("TableReadAsText", message, warning=True))
            return None
        keys = (*conversations.KEYS, *record_fields.KEYS, "margin", *content)
        known = {tables.column_key(key): key for key in keys}

        @functools.cache
        def spelling(name: str) -> str:
            return known.get(tables.column_key(name), name)

        return ((where, {spelling(k): v for k, v in row.items()}) for where, row in rows)

    def _interpret(
        self, value: Record | TextBlock
    ) -> tuple[str, TextBlock | Labelled | None, list[Finding]]:
        """Return a value's kind, its text or its tokens unless it is skipped, and its findings."""
        if isinstance(value, TextBlock):
            return TEXT, value, []
        if not self.text_field:
            if conversations.is_conversation(value):
                return CHAT, *self._conversation(value)
            # A table has an empty `text` in the rows that are completions.
            lacks_text = value.get("text") is None or (
                not value["text"] and value.get("completion")
            )
            if lacks_text and ("prompt" in value or record_fields.is_pair(value)):
                return COMPLETION, *self._completion(value)
        key = self.text_field or "text"
        findings = list(record_fields.ignored(value, (key,), has_answers=False))
        if self.text_field:  # its author chose what to train on
            findings = [finding._replace(is_loss=False) for finding in findings]
        return TEXT, self._document(value, key), findings

    def _document(self, record: Record, key: str) -> TextBlock | None:
        try:
            text = conversations.text_of(record, key)
        except BadRecord as error:
            advice = f"{self.workload}.data.textField names the field to train on"
            raise BadRecord(f"{error}. {advice}") from error
        return TextBlock(text) if text else None

    def _conversation(self, record: Record) -> tuple[Labelled | None, list[Finding]]:
        try:
            conversation = record_fields.without_media(conversations.parse(record))
        except BadRecord:
            if record_fields.is_pair(record):  # its answers are in `chosen` and `rejected`
                return None, [record_fields.PAIRS]
            raise
        texts = [str(message["content"]) for message in conversation.messages]
        findings = [
            *conversation.findings,
            *record_fields.unanswerable(record, conversation),
            *record_fields.ignored(record, conversation.used_keys, has_answers=True),
            *record_fields.ignored_text(record, conversation.used_keys, texts),
        ]
        if not conversation.answers:
            return None, findings
        example, rendered = self._chat.encode(conversation)
        return self._checked(example, findings + rendered)

    def _completion(self, record: Record) -> tuple[Labelled | None, list[Finding]]:
        """Tokenize a prompt and its completion as they are, with no chat template."""
        if record_fields.is_undesirable(record):
            return None, [record_fields.UNDESIRABLE]
        if record_fields.is_pair(record) and record.get("completion") is None:
            return None, [record_fields.PAIRS]
        prompt, completion = (conversations.text_of(record, k) for k in ("prompt", "completion"))
        findings = list(record_fields.ignored(record, ("completion",), has_answers=True))
        findings += record_fields.ignored_text(record, ("prompt",), [prompt, completion])
        for key in ("system", "system_prompt", "tools"):
            if record.get(key):
                problem = f"have `{key}`, which needs a chat template"
                remedy = "Write `prompt` and `completion` as lists of messages."
                findings.append(Finding("PartsDropped", problem, remedy, is_loss=True))
        if not completion:
            return None, [*findings, record_fields.NO_ANSWER]
        if (eos := self.tokenizer.eos_token) and completion.rstrip().endswith(eos):
            completion = completion.rstrip().removesuffix(eos)
        answer = Answer(len(prompt), len(prompt + completion), self.separator)
        ids, labels, stops = self._labeller.encode(prompt + completion, [answer])
        if self._prefix and ids[:1].tolist() != self._prefix:
            ids, labels = np.insert(ids, 0, self._prefix), np.insert(labels, 0, IGNORED)
        return self._checked(Labelled(ids, labels, stops), findings)

    def _checked(
        self, example: Labelled, findings: list[Finding]
    ) -> tuple[Labelled | None, list[Finding]]:
        if (example.labels[1:] == IGNORED).all():
            return None, [*findings, record_fields.NO_ANSWER]
        return example, findings if example.stops else [*findings, _NO_STOP]

    def _encode_blocks(self, blocks: list[TextBlock]) -> Iterator[Any]:
        texts = [
            b.text + "\n" if self.separator is None and b.last and b.text[-1] != "\n" else b.text
            for b in blocks
        ]
        if self.tokenizer.name_or_path == BYTES and not self.tokenizer.get_added_vocab():
            yield from (np.frombuffer(text.encode(), np.uint8) for text in texts)
        elif texts:
            options = {"return_attention_mask": False, "return_token_type_ids": False}
            encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False, **options)
            yield from map(self._delimit, blocks, encoded["input_ids"])

    def _delimit(self, block: TextBlock, ids: list[int]) -> list[int]:
        """Begin and end a document, unless its text already does, as a rendered chat may."""
        if block.first and ids[:1] != self._prefix:
            ids = self._prefix + ids
        if not block.last or self.separator is None:
            return ids
        return ids if block.text.rstrip().endswith(self._separator_text) else [*ids, self.separator]

    @functools.cached_property
    def _separator_text(self) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.separator))

    @functools.cached_property
    def _prefix(self) -> list[int]:
        bos = [self.tokenizer.bos_token_id]
        return bos if self.adds_bos and self.tokenizer("a")["input_ids"][:1] == bos else []

    @functools.cached_property
    def _labeller(self) -> Labeller:
        return Labeller(self.tokenizer)

    @functools.cached_property
    def _chat(self) -> ChatEncoder:
        if not self.tokenizer.chat_template:
            problem = "the data is conversations, and the tokenizer has no chat template"
            raise bad_data(f"{self.workload}.data.chatTemplate", f"{problem}. Set one here")
        return ChatEncoder(self.tokenizer, self.eos_token_ids, self.template_arguments)
