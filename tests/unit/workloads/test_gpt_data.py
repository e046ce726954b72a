"""The `gpt` workload: from data files to tokens."""

import gzip
import io
import itertools
import json
import re

import pyarrow.parquet
import pytest
import torch
import transformers

from deepspeed_trainer.data import records, text_files
from deepspeed_trainer.data.text.tokenizers import byte_tokenizer
from deepspeed_trainer.workloads.common.losses import NO_TARGET
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records as agent
from tests.helpers import CORPUS
from tests.train_jobs import GPT
from tests.training import open_gpt

TEXT = "Größe — 大きさ 🙂\n" + CORPUS[:3000].rstrip("\n") + "\n"
DOCUMENTS = [{"text": line + "\n", "id": [n]} for n, line in enumerate(TEXT.split("\n")[:-1])]
LINES = "".join(json.dumps(document, ensure_ascii=False) + "\n" for document in DOCUMENTS)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def notices(monkeypatch):
    monkeypatch.setattr(agent, "send", (sent := []).append)
    return sent


@pytest.fixture
def open_data(tmp_path):
    storage = tmp_path / "runs [1]"

    def open_files(files, tokenizer=None, **data):
        for name, contents in files.items():
            (storage / name).parent.mkdir(parents=True, exist_ok=True)
            (storage / name).write_bytes(
                contents if isinstance(contents, bytes) else contents.encode()
            )
        if not data.keys() & {"path", "paths", "synthetic"}:
            data["path"] = next(iter(files))
        if tokenizer:
            created = byte_tokenizer()
            special = ["<|im_start|>", "<|im_end|>"]
            created.add_special_tokens({"eos_token": "</s>", "extra_special_tokens": special})
            created.save_pretrained(storage / tokenizer)
        options = {"data": {"sequenceLength": 32, **data}, "tokenizer": tokenizer}
        return open_gpt(GPT["gpt"] | options, storage)

    open_files.storage = storage
    return open_files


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
    assert re.search(r"1 file\(s\) .*README", notices[0].message)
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


def turns(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": content} for content in contents]}


def trained_spans(workload):
    """Decode each conversation, with the tokens that are trained on in brackets."""
    samples, texts = workload.training_samples(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.context.storage / "words")
    batch = samples.batch(range(len(samples)), 0)
    row, rows = batch.tensors["inputs"][0], batch.tensors["rows"]
    answers = torch.full_like(row, -100).index_put(
        [batch.tensors["chosen"]], batch.tensors["targets"]
    )
    for inputs, targets, length in zip(row[rows], answers[rows], samples.lengths(), strict=True):
        parts = [tokenizer.decode(inputs[0])]
        for at, target in enumerate(targets[:length].tolist(), 1):
            parts.append(
                tokenizer.decode(inputs[at])
                if target == NO_TARGET
                else f"[{tokenizer.decode(target)}]"
            )
        texts.append("".join(parts).replace("][", ""))
    return texts


CONVERSATION_FORMATS = {
    "messages": turns("Hi\n\nyou", "Yes"),
    "parts": turns([{"type": "text", "text": "Hi\n\n"}, {"type": "text", "text": "you"}], "Yes"),
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "Hi\n\nyou"}, {"from": "GPT", "value": "Yes"}]
    },
    "Dolly": {"instruction": "Hi", "context": "you", "response": "Yes", "category": "qa"},
    "Alpaca": {"instruction": "Hi", "input": "you", "output": "Yes", "text": "not this"},
}


@pytest.mark.parametrize(
    "files",
    [{"a.jsonl": jsonl(row)} for row in CONVERSATION_FORMATS.values()]
    + [{"a.parquet": parquet([CONVERSATION_FORMATS["ShareGPT"]])}],
    ids=[*CONVERSATION_FORMATS, "Parquet"],
)
def test_every_conversation_format_reads_the_same(open_data, files):
    workload = open_data(files, "words", chatTemplate=CHATML, sequenceLength=99)
    assert trained_spans(workload) == [
        "<|im_start|>user\nHi\n\nyou<|im_end|>\n<|im_start|>assistant\n[Yes<|im_end|>]"
    ]


QA_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}Q:{{ m.content }} A:"
    "{% else %}ANSWER{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("{{ m.content }}</s>", "Q:A A:[A</s>]Q:b A:[ A: </s>]"),
        ("{{ m.content | trim }} </s>", "Q:A A:[A </s>]Q:b A:[A: </s>]"),
        ("{{ m.content }}{{ '\n' }}", "Q:A A:[A\n]Q:b A:[ A: \n]"),
        ("{{ m.content }}</a></s>.", "Q:A A:[A</a></s>].Q:b A:[ A: </a></s>]"),
        # Like Qwen3's, this template renders the last turn differently from the others.
        (
            "{{ '<think>' if loop.index == 4 }}{{ m.content }}</s>",
            "Q:A A:[A</s>]Q:b A:[<think> A: </s>]",
        ),
        ("{% generation %}>{{ m.content }}{% endgeneration %}</s>", "Q:A A:[>A]</s>Q:b A:[> A: ]"),
    ],
)
def test_only_answers_are_trained_on_with_any_template(open_data, answer, expected):
    files = {"a.jsonl": jsonl(turns("A", "A", "b", " A: ", "unanswered"))}
    template = QA_TEMPLATE.replace("ANSWER", answer)
    assert trained_spans(open_data(files, "words", chatTemplate=template, sequenceLength=99)) == [
        expected
    ]


def test_history_weights_and_tools_are_read(open_data):
    call = {"function": {"name": "f", "arguments": '{"a": 1}'}}
    calling = turns("a", None) | {"tools": '[{"name": "f"}]'}
    calling["messages"][1]["tool_calls"] = [call]
    unweighted = turns("a", "b", "c", "d")
    unweighted["messages"][1]["weight"] = 0
    rows = [{"instruction": "c", "output": "d", "history": [["a", "b"]]}, unweighted, calling]
    answer = "{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls else m.content }}</s>"
    template = "{{ tools[0].name if tools }}" + QA_TEMPLATE.replace("ANSWER", answer)
    assert trained_spans(open_data({"a.jsonl": jsonl(*rows)}, "words", chatTemplate=template)) == [
        "Q:a A:[b</s>]Q:c A:[d</s>]",
        "Q:a A:b</s>Q:c A:[d</s>]",
        'fQ:a A:[{"a": 1}</s>]',
    ]


def test_long_conversations_are_truncated_or_dropped_and_counted(open_data, notices):
    files = {"a.jsonl": jsonl(turns("a", "b"), turns("a", "b" * 20), turns("a" * 20, "b"))}
    template = QA_TEMPLATE.replace("ANSWER", "{{ m.content }}</s>")
    workload = open_data(files, "words", chatTemplate=template, sequenceLength=9)
    assert trained_spans(workload) == ["Q:a A:[b</s>]", "Q:a A:[bbbb]"]
    assert re.search("Of 3 .* 1 are truncated .* 1 are dropped", notices[0].message)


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
        ("a.jsonl", GOOD + jsonl(turns("a")), "line 2: the conversation has no answer"),
        ("a.jsonl", jsonl(turns("a", 7)), r"in messages\[1\], `content` must be text, not int"),
        ("a.jsonl", GOOD.replace('"user"', '"usr"'), "has the role 'usr'"),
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
        ("{{ messages[0].content }}", "omits the assistant's turn"),
    ],
)
def test_a_bad_template_is_reported(open_data, template, message):
    with pytest.raises(JobError, match=message):
        open_data({"a.jsonl": GOOD}, chatTemplate=template)
