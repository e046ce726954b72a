"""From a job's files to tokens: one stream of text, or conversations with their answers marked."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.config.gpt import GptData
from deepspeed_trainer.data import records
from deepspeed_trainer.data.sources import Source, bad_data
from deepspeed_trainer.data.text import conversations
from deepspeed_trainer.data.text.conversations import BadRecord, Chat
from deepspeed_trainer.data.text.tokenizers import BYTES
from deepspeed_trainer.data.text_files import read_blocks

SUFFIXES = (".txt", *records.SUFFIXES)
_BATCH_CHARACTERS = 4 << 20  # enough to keep the tokenizer's threads busy


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.integer]
    learnt: NDArray[np.bool_] | None = None  # for a conversation


@dataclass(frozen=True)
class _Text:
    text: str
    first: bool  # of its document
    last: bool


_Item = tuple[Source, str | None, Any]  # a place in a file, and a text or a conversation's record


def tokenize(sources: list[Source], config: GptData, tokenizer: Any) -> Iterator[Tokens]:
    """The first record decides which kind the data is."""
    items = (item for source in sources for item in _items(source, config.text_field))
    if not (first := next(items, None)):
        return
    is_text = isinstance(first[2], _Text)

    def alike() -> Iterator[_Item]:
        for source, place, item in itertools.chain([first], items):
            if isinstance(item, _Text) != is_text:
                kinds = ("a conversation", "text") if is_text else ("text", "conversations")
                raise source.bad("this is {}, but what came before is {}".format(*kinds), place)
            yield source, place, item

    if is_text:
        bos = tokenizer.bos_token_id  # a document begins as the tokenizer begins any text
        opening = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        texts = (text for _, _, text in alike())
        yield from _packed(texts, tokenizer, opening, tokenizer.eos_token_id)
        return
    chat = _chat(tokenizer)
    for source, place, record in alike():
        try:
            messages, tools = conversations.as_messages(record), conversations.tools_of(record)
            yield Tokens(*chat.encode(messages, tools))
        except BadRecord as error:
            raise source.bad(str(error), place) from error


def tokenize_texts(sources: list[Source], field: str, tokenizer: Any, end: int) -> Iterator[Tokens]:
    """Only text, with that token after each document."""
    texts = (text for source in sources for _, _, text in _items(source, field))
    return _packed(texts, tokenizer, [], end)


def _items(source: Source, text_field: str | None) -> Iterator[_Item]:
    if source.suffix not in records.SUFFIXES:
        blocks = itertools.pairwise(itertools.chain(read_blocks(source), [""]))
        for number, (block, following) in enumerate(blocks):
            yield source, None, _Text(block, first=not number, last=not following)
        return
    for place, record in records.read_records(source):
        if not text_field and conversations.is_conversation(record):
            yield source, place, record
            continue
        try:
            text = conversations.text_of(record, text_field or "text")
        except BadRecord as error:
            workload = source.field.partition(".")[0]
            advice = f"{workload}.data.textField names the field of text to learn"
            raise source.bad(f"{error}. {advice}", place) from error
        if text:
            yield source, place, _Text(text, first=True, last=True)


def _chat(tokenizer: Any) -> Chat:
    if not tokenizer.chat_template:
        problem = "the data is conversations, and the tokenizer has no chat template. Give one here"
        raise bad_data("gpt.data.chatTemplate", problem)
    return Chat(tokenizer)


def _packed(
    texts: Iterable[_Text], tokenizer: Any, opening: list[int], eos: int | None
) -> Iterator[Tokens]:
    """A document ends with `eos`, or with a line end where there is none."""
    for batch in _batches(texts):
        words = [t.text + "\n" * (t.last and eos is None and t.text[-1] != "\n") for t in batch]
        if tokenizer.name_or_path == BYTES:
            yield Tokens(np.frombuffer("".join(words).encode(), np.uint8))
            continue
        encoded = tokenizer(words, add_special_tokens=False, verbose=False)["input_ids"]
        ids: list[Any] = []
        for text, tokens in zip(batch, encoded, strict=True):
            ids += opening * text.first + tokens + [eos] * (text.last and eos is not None)
        yield Tokens(np.array(ids, np.int64))


def _batches(texts: Iterable[_Text]) -> Iterator[list[_Text]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text.text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
