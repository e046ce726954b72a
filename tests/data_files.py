"""The same records in each file format."""

import io
import json

import pandas as pd
import pyarrow.ipc
import pyarrow.parquet
import tokenizers

from deepspeed_trainer.data.text.tokenizers import byte_tokenizer


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _table(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return pyarrow.table({name: [row.get(name) for row in rows] for name in names})


def parquet(rows):
    pyarrow.parquet.write_table(_table(rows), file := io.BytesIO())
    return file.getvalue()


def arrow(rows, writer=pyarrow.ipc.new_stream):
    table, file = _table(rows), io.BytesIO()
    with writer(file, table.schema) as out:
        out.write_table(table)
    return file.getvalue()


def csv(rows, nested=json.dumps, **options):
    """`nested` turns a list or an object into a cell. pandas itself would use `repr`."""
    cells = [
        {k: nested(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in rows
    ]
    return pd.DataFrame(cells).to_csv(index=False, **options)


def tokenizer_with_bos():
    """Return a byte-level tokenizer that begins every text with BOS, as Llama's does."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<eos>"})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    return tokenizer
