"""The texts that `dsjob predict` is given."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from deepspeed_trainer.data import records
from deepspeed_trainer.data.fields import SUFFIXES, read_fields
from deepspeed_trainer.data.sources import find_one
from deepspeed_trainer.data.text_files import read_blocks


def read_inputs(given: str, fields: Sequence[str]) -> Iterator[list[str]]:
    """Those fields of each record or row. Any other file has one input a line, with tabs between
    its fields."""
    source = find_one("", given, Path(), (".txt", *records.SUFFIXES))
    if source.suffix in SUFFIXES:
        yield from (values for _, values in read_fields(source, fields))
        return
    for number, line in enumerate("".join(read_blocks(source)).split("\n"), 1):
        if line.strip():
            if len(values := line.split("\t", len(fields) - 1)) < len(fields):
                raise source.bad("the model takes two texts, with a tab between", f"line {number}")
            yield values
