"""Tokenize data files into one stream of text, or into conversations with a loss mask."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.config.gpt_data import GptData
from deepspeed_trainer.data import records
from deepspeed_trainer.data.sources import Source, bad_data
from deepspeed_trainer.data.text import conversations
from deepspeed_trainer.data.text.conversations import BadRecord, ChatEncoder
from deepspeed_trainer.data.text.tokenizers import BYTES
from deepspeed_trainer.data.text_files import read_blocks

SUFFIXES = (".txt", *records.SUFFIXES)
_BATCH_CHARACTERS = 4 << 20  # enough to keep the tokenizer's threads busy


@dataclass(frozen=True)
class Tokens:
    """A run of text tokens, or one conversation."""

    ids: NDArray[np.integer]
    loss_mask: NDArray[np.bool_] | None = None  # only for a conversation


@dataclass(frozen=True)
class _TextBlock:
    text: str
    first: bool  # it begins a document
    last: bool  # it ends one


_Item = tuple[Source, str | None, Any]  # a file, a location in it, and a block or a record


def tokenize(sources: list[Source], config: GptData, tokenizer: Any) -> Iterator[Tokens]:
    """Tokenize text or conversations. The first record decides which the data is."""
    items = (item for source in sources for item in _read_items(source, config.text_field))
    if not (first := next(items, None)):
        return
    is_text = isinstance(first[2], _TextBlock)

    def same_kind() -> Iterator[_Item]:
        for source, location, item in itertools.chain([first], items):
            if isinstance(item, _TextBlock) != is_text:
                found, expected = (
                    ("a conversation", "text") if is_text else ("text", "conversations")
                )
                raise source.error(
                    f"this is {found}, but the earlier records are {expected}", location
                )
            yield source, location, item

    if is_text:
        bos = tokenizer.bos_token_id  # a document begins as the tokenizer begins any text
        prefix = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        texts = (text for _, _, text in same_kind())
        yield from _tokenize_blocks(texts, tokenizer, prefix, tokenizer.eos_token_id)
        return
    chat = _chat_encoder(tokenizer)
    for source, location, record in same_kind():
        try:
            messages, tools = conversations.as_messages(record), conversations.tools_of(record)
            yield Tokens(*chat.encode(messages, tools))
        except BadRecord as error:
            raise source.error(str(error), location) from error


def tokenize_texts(
    sources: list[Source], field: str, tokenizer: Any, separator: int
) -> Iterator[Tokens]:
    """Tokenize plain text, with the token `separator` after each document."""
    texts = (text for source in sources for _, _, text in _read_items(source, field))
    return _tokenize_blocks(texts, tokenizer, [], separator)


def _read_items(source: Source, text_field: str | None) -> Iterator[_Item]:
    if source.suffix not in records.SUFFIXES:
        blocks = itertools.pairwise(itertools.chain(read_blocks(source), [""]))
        for number, (block, following) in enumerate(blocks):
            yield source, None, _TextBlock(block, first=not number, last=not following)
        return
    for location, record in records.read_records(source):
        if not text_field and conversations.is_conversation(record):
            yield source, location, record
            continue
        try:
            text = conversations.text_of(record, text_field or "text")
        except BadRecord as error:
            workload = source.field.partition(".")[0]
            advice = f"{workload}.data.textField names the field to train on"
            raise source.error(f"{error}. {advice}", location) from error
        if text:
            yield source, location, _TextBlock(text, first=True, last=True)


def _chat_encoder(tokenizer: Any) -> ChatEncoder:
    if not tokenizer.chat_template:
        problem = "the data is conversations, and the tokenizer has no chat template. Set one here"
        raise bad_data("gpt.data.chatTemplate", problem)
    return ChatEncoder(tokenizer)


def _tokenize_blocks(
    texts: Iterable[_TextBlock], tokenizer: Any, prefix: list[int], eos: int | None
) -> Iterator[Tokens]:
    """Tokenize in batches. A document ends with `eos`, or with a newline if `eos` is None."""
    for batch in _batches(texts):
        strings = [_with_newline(text) if eos is None else text.text for text in batch]
        if tokenizer.name_or_path == BYTES:
            yield Tokens(np.frombuffer("".join(strings).encode(), np.uint8))
            continue
        encoded = tokenizer(strings, add_special_tokens=False, verbose=False)["input_ids"]
        ids: list[int] = []
        for text, tokens in zip(batch, encoded, strict=True):
            if text.first:
                ids += prefix
            ids += tokens
            if text.last and eos is not None:
                ids.append(eos)
        yield Tokens(np.array(ids, np.int64))


def _with_newline(block: _TextBlock) -> str:
    return block.text + "\n" if block.last and block.text[-1] != "\n" else block.text


def _batches(texts: Iterable[_TextBlock]) -> Iterator[list[_TextBlock]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text.text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
