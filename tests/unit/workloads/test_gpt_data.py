"""The `gpt` workload: from data files to tokens."""

import gzip
import json
import re

import pytest

from deepspeed_trainer.data import records, text_files
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from dsjob_runtime.failures import JobError
from tests.chats import CHATML, turns
from tests.data_files import arrow, csv, jsonl, parquet, tokenizer_with_bos
from tests.helpers import CORPUS

TEXT = "Größe — 大きさ 🙂\n" + CORPUS[:3000].rstrip("\n") + "\n"
DOCUMENTS = [{"text": line + "\n", "id": [n]} for n, line in enumerate(TEXT.split("\n")[:-1])]
LINES = "".join(json.dumps(document, ensure_ascii=False) + "\n" for document in DOCUMENTS)


def stream(workload):
    """Return all the tokens, after checking that each target is the next input."""
    samples = workload.training_samples()
    batch = samples.batch(range(len(samples)), 0)
    inputs, targets = batch.tensors["inputs"].flatten(), batch.tensors["targets"].flatten()
    tokens = [int(inputs[0]), *targets[targets != NO_TARGET].tolist()]
    assert inputs[: len(tokens) - 1].tolist() == tokens[:-1]
    assert batch.work[:3] == (len(tokens) - 1, len(samples), len(tokens) - 1)
    return tokens


FORMATS = {
    "a.txt": TEXT,
    "bom and crlf.TXT": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-32": TEXT.encode("utf-32"),
    "no last line end [2].txt": TEXT[:-1],
    "a.gz": gzip.compress(TEXT.encode("utf-8-sig")),
    "a.jsonl": LINES,
    "joined.JSONL": "\ufeff" + LINES.replace("}\n", "}\r\n\r\n \n\ufeff"),
    "a.ndjson.gz": gzip.compress(LINES[:-1].encode()),
    "lines.json": LINES,
    "list.json": json.dumps(DOCUMENTS, indent=2),
    "one line.json": json.dumps(DOCUMENTS).encode("utf-16"),
    "a.parquet": parquet(DOCUMENTS),
    "a.arrow": arrow(DOCUMENTS),
    "a.csv": csv(DOCUMENTS),
}


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("name", FORMATS)
def test_the_tokens_are_the_same_however_the_text_was_saved(open_data, monkeypatch, name, block):
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", block)
    assert bytes(stream(open_data({name: FORMATS[name]}))) == TEXT.encode()


def test_folders_globs_and_several_sources(open_data, notices):
    files = {
        "d/b/2.jsonl": jsonl({"text": "two"}),
        "d/a.txt": "one",
        "d/c.parquet": parquet([{"text": "3"}]),
    }
    files |= {"d/README.md": "no", "d/._a.txt": b"\0", "d/_temporary/x.txt": "no", "e.txt": "four"}
    assert bytes(stream(open_data(files, path="d"))) == b"one\ntwo\n3\n"
    assert re.search(r"1 file\(s\) .*README", notices["FilesPassedOver"])
    assert bytes(stream(open_data({}, paths=["e.txt", "d/**/*.jsonl"]))) == b"four\ntwo\n"


def test_documents_end_with_eos_and_a_changed_file_invalidates_the_cache(open_data, capsys):
    rows = {"a.jsonl": jsonl({"body": "a"}, {"body": ""}, {"body": "b"})}
    first = open_data(rows, "words", textField="body")
    assert stream(first) == [97, 256, 98, 256]
    capsys.readouterr()
    open_data({}, "words", path="a.jsonl", textField="body")
    assert capsys.readouterr().out == ""
    changed = open_data({"a.jsonl": jsonl({"body": "c"})}, "words", textField="body")
    assert stream(changed) == [99, 256]
    assert changed.data_fingerprints() != first.data_fingerprints()


def test_synthetic_tokens_depend_on_their_index_alone(open_data):
    open_data.storage.mkdir()
    samples = open_data({}, synthetic={"vocabulary": 1000}).training_samples()
    one, other = (
        samples.batch(indices, 0).tensors["inputs"] for indices in ([5, 999_999], [999_999])
    )
    assert one[1].tolist() == other[0].tolist() != one[0].tolist()
    assert 256 < one.max() < 1000


@pytest.mark.parametrize("text", ["a", "<bos>a", "a<eos>", "<bos>a<eos>"])
def test_a_document_has_one_bos_and_one_eos(open_data, text):
    tokenizer = tokenizer_with_bos()
    tokenizer.save_pretrained(open_data.storage / "bos")
    workload = open_data({"a.jsonl": jsonl({"text": text})}, "bos")
    assert tokenizer.decode(stream(workload)) == "<bos>a<eos>"


def test_a_table_with_no_known_column_stays_text_with_a_warning(open_data, notices):
    table = "name,age\nAda,36\n"
    assert bytes(stream(open_data({"a.csv": table}))) == table.encode()
    assert "a.csv has no column 'text' or" in notices["TableReadAsText"]
    assert bytes(stream(open_data({}, path="a.csv", textField="Name"))) == b"Ada\n"


GOOD = jsonl(turns("a", "b"))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("other", None, "can't read .*other: No such file"),
        ("*.txt", None, r"\*\.txt matches no file"),
        ("nope://a", None, "can't read nope://a: Protocol not known"),
        ("a.txt", "", "it holds no text"),
        ("a.txt", "one\ntwo\ncafé".encode("cp1252"), "a.txt, line 3: byte 0xe9 is not UTF-8"),
        ("a.txt", b"PK\x03\x04\x00", "line 1: byte 0x00"),
        ("a.txt", gzip.compress(TEXT.encode())[:-20], "can't read .*ended before"),
        ("a.parquet", "text", "can't read .*a.parquet: .*Parquet"),
        (
            "a.parquet",
            parquet([{"text": "a"}, {"text": None}]),
            "row 2: `text` must be text, not null",
        ),
        (
            "a.jsonl",
            '{"text": "a"}\n\n{"text": a}\n{"text": "b"}\n',
            "a.jsonl, line 3: not valid JSON",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "a"\n{"text": "b"}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut sh', "line 2: not valid JSON: Unterminated"),
        ("a.json", '[{"text": "a"},\n', "line 2: not valid JSON: the list has no closing"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: a record must be a JSON object"),
        ("a.jsonl", '{"body": "a"}', "line 1: there is no `text`, only 'body'. gpt.data.textField"),
        ("a.jsonl", '{"text": "\\ud83d"}', "an unpaired surrogate"),
        ("a.jsonl", '{"a":' * 9999, "nested too deeply"),
        ("a.jsonl", '{"text": "' + "a" * (4 << 20), "line 1: the record is longer than"),
        ("a.jsonl", GOOD + '{"text": "a"}', "line 2: this is text, but the earlier records are"),
        ("a.jsonl", jsonl(turns("a")), "no text to train on. 1 of 1 .* no answer .*line 1"),
        ("a.jsonl", jsonl(turns("a", 7)), r"in messages\[1\], `content` must be text, not int"),
        ("a.jsonl", jsonl({"messages": "hello"}), "`messages` is text, but not JSON"),
        ("a.jsonl", jsonl({"prompt": "a"}), "there is no `completion`"),
        ("a.jsonl", jsonl(turns("a", "\ud83d")), "an unpaired surrogate"),
        ("a.jsonl", jsonl(turns("a", "b") | {"chat_template_kwargs": {"tokenize": 1}}), "variable"),
        ("a.arrow", "text", "can't read .*a.arrow"),
        ("a.jsonl", jsonl({"instruction": "a"}), "there is no `output`"),
        ("a.jsonl", jsonl(turns("a" * 40, "b")), r"no conversation has an answer within"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_data_is_reported_with_its_location(open_data, monkeypatch, name, contents, message):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1 << 20)
    with pytest.raises(JobError, match=rf"spec\.train\.gpt\.data(\.path)?: .*{message}") as raised:
        open_data(
            {} if contents is None else {name: contents}, "words", path=name, chatTemplate=CHATML
        )
    assert raised.value.failure.reason == "InvalidData"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "chatTemplate: the data is conversations, and the tokenizer has no chat template"),
        ("{{ raise_exception('no') }}", "line 1: the chat template fails: no"),
        ("{% for %}", "line 1: the chat template fails"),
        ("{{ messages[0].content }}", "have text of the assistant that the chat template drops"),
    ],
)
def test_a_bad_template_is_reported(open_data, template, message):
    with pytest.raises(JobError, match=message):
        open_data({"a.jsonl": GOOD}, chatTemplate=template)
