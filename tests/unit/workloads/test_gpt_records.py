"""What a record of the `gpt` workload means, in every shape and file format."""

import json
import re

import datasets
import pyarrow.ipc
import pytest

from dsjob_runtime.failures import JobError
from tests.chats import CHATML, assistant, call, result, samples_of, tool, turns, user
from tests.data_files import arrow, csv, jsonl, parquet, tokenizer_with_bos

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ 'Think' if think }}{% for m in messages %}"
    "{% if m.role != 'assistant' %}{{ m.role }}:{{ m.content }}|{% else %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endif %}{% endfor %}"
)


@pytest.fixture
def read(open_data):
    def read_records(contents, name="a.jsonl", **data):
        files = {name: jsonl(*contents) if isinstance(contents, list) else contents}
        data = {"chatTemplate": TEMPLATE, "sequenceLength": 999} | data
        return samples_of(open_data(files, "words", **data))

    return read_records


def said(*pairs):
    return {"conversations": [{"from": role, "value": value} for role, value in pairs]}


TEXT_PARTS = [{"type": "text", "text": "Hi\n\n"}, {"type": "text", "text": "you"}]
PLAIN = "user:Hi\n\nyou|⟦Yes</s>⟧"
CALLING = 'user:Hi|⟦f{"a": 1}</s>⟧tool:2|⟦Yes</s>⟧'
FUNCTION = {"name": "f", "arguments": {"a": 1}}
SHAPES = {
    "messages": (turns("Hi\n\nyou", "Yes"), PLAIN),
    "parts": (turns(TEXT_PARTS, "Yes"), PLAIN),
    "ShareGPT": (said(("human", "Hi\n\nyou"), ("GPT", "Yes")), PLAIN),
    "Dolly": ({"instruction": "Hi", "context": "you", "response": "Yes", "category": "qa"}, PLAIN),
    "Alpaca": ({"instruction": "Hi", "input": "you", "output": "Yes", "text": "no"}, PLAIN),
    "history": (
        {"instruction": "c", "output": "d", "history": [["a", "b"]], "system": "s"},
        "system:s|user:a|⟦b</s>⟧user:c|⟦d</s>⟧",
    ),
    "completion as text": ({"prompt": "2+2=", "completion": " 4"}, "2+2=⟦ 4</s>⟧"),
    "completion with EOS": ({"prompt": "2+2=", "completion": "4</s>"}, "2+2=⟦4</s>⟧"),
    "completion as messages": (
        {"prompt": turns("a", "b", "c")["messages"], "completion": [assistant("d")]},
        "user:a|b</s>user:c|⟦d</s>⟧",
    ),
    "text after messages": ({"prompt": [user("Hi\n\nyou")], "completion": "Yes"}, PLAIN),
    "weights": (
        {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d", weight=1)]},
        "user:a|b</s>user:c|⟦d</s>⟧",
    ),
    "tool calls": (
        {
            "messages": [
                user("Hi"),
                assistant(None, tool_calls=[call("f", a=1)]),
                result("2", "f"),
                assistant("Yes"),
            ]
        },
        CALLING,
    ),
    "ShareGPT's calls": (
        said(
            ("human", "Hi"),
            ("function_call", json.dumps(FUNCTION)),
            ("observation", "2"),
            ("gpt", "Yes"),
        ),
        CALLING,
    ),
    "ShareGPT's parallel calls": (
        said(("human", "Hi"), ("function_call", f"<think>t</think>{json.dumps([FUNCTION] * 2)}")),
        'user:Hi|⟦<think>t</think>f{"a": 1}f{"a": 1}</s>⟧',
    ),
    "OpenAI's older calls": (
        {
            "functions": [{"name": "f"}],
            "messages": [
                user("Hi"),
                assistant(None, function_call={"name": "f", "arguments": '{"a": 1}'}),
                {"role": "function", "name": "f", "content": "2"},
                assistant("Yes"),
            ],
        },
        '[{"type": "function", "function": {"name": "f"}}]' + CALLING,
    ),
    "Llama's calls": (
        {
            "messages": [
                user("Hi"),
                assistant("", tool_calls=[{"name": "f", "parameters": {"a": 1}}]),
            ]
        },
        CALLING.partition("tool")[0],
    ),
    "a function as text": (
        turns("Hi\n\nyou", "Yes") | {"tools": [{"function": '{"name": "f"}'}]},
        '[{"function": {"name": "f"}}]' + PLAIN,
    ),
    "nulls": (
        turns("Hi\n\nyou", "Yes") | {"tools": "null", "chat_template_kwargs": {"tools": None}},
        PLAIN,
    ),
    "two system prompts": (
        said(("system", "t"), ("human", "Hi\n\nyou"), ("gpt", "Yes")) | {"system_prompt": "s"},
        "system:s\n\nt|" + PLAIN,
    ),
    "a repeated prompt": (turns("Hi\n\nyou", "Yes") | {"prompt": "Hi\n\nyou"}, PLAIN),
    "JSON as a completion": (
        {"prompt": "a", "completion": '[{"role": "cook"}]'},
        'a⟦[{"role": "cook"}]</s>⟧',
    ),
    "template variables": (
        turns("Hi\n\nyou", "Yes") | {"chat_template_kwargs": {"think": True}},
        "Think" + PLAIN,
    ),
}
FILE_FORMATS = {
    "a.jsonl": lambda rows: jsonl(*rows),
    "a.parquet": parquet,
    "a.arrow": arrow,
    "a.feather": lambda rows: arrow(rows, pyarrow.ipc.new_file),
    "a.csv": csv,
    "pandas.csv": lambda rows: csv(rows, repr),
    "a.tsv": lambda rows: csv(rows, sep="\t"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_record_means_the_same_in_every_file_format(read, notices, shape):
    record, expected = SHAPES[shape]
    for name, write in FILE_FORMATS.items():
        if shape == "parts" and name.endswith(("parquet", "arrow", "feather")):
            record = turns(TEXT_PARTS, [{"type": "text", "text": "Yes"}])  # a column has one type
        assert read(write([record]), name) == [expected], name
    assert notices == {}


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_records_gain_no_fields_from_each_other(read, name):
    """Arrow gives every struct the fields of all rows, and CSV gives every row all columns."""
    records = [
        {"messages": [user("a"), assistant("", tool_calls=[call("f", x="1")])]},
        {"messages": [user("b"), assistant("", tool_calls=[call("g", y=[2])])], "system": "s"},
        turns("c", "d") | {"tools": [tool("f", x="string"), tool("g", y="array")]},
    ]
    first, second, third = read(FILE_FORMATS[name](records), name)
    assert [first, second] == ['user:a|⟦f{"x": "1"}</s>⟧', 'system:s|user:b|⟦g{"y": [2]}</s>⟧']
    assert third == json.dumps(records[2]["tools"]) + "user:c|⟦d</s>⟧"


def test_a_csv_that_datasets_wrote_is_read(read, tmp_path):
    record = {"prompt": turns("a} {", "b'", "c")["messages"], "completion": [assistant("d")]}
    datasets.Dataset.from_list([record]).to_csv(tmp_path / "a.csv")
    assert read((tmp_path / "a.csv").read_text(), "a.csv") == ["user:a} {|b'</s>user:c|⟦d</s>⟧"]


def test_a_saved_dataset_is_read_by_split_and_without_its_cache_files(open_data):
    call_with_null = assistant("", tool_calls=[call("f", a=None)])
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    splits = {
        "train": datasets.Dataset.from_list(
            [turns("a", "b"), {"messages": [user("c"), call_with_null]}], features
        ),
        "test": datasets.Dataset.from_list([turns("e", "f")], features),
    }
    folder = open_data.storage / "saved"
    datasets.DatasetDict(splits).save_to_disk(folder, num_shards={"train": 2})
    datasets.load_from_disk(folder / "train").map(lambda row: row)
    assert list(folder.glob("train/cache-*.arrow"))

    def opened(path="saved", **data):
        return open_data({}, "words", path=path, chatTemplate=TEMPLATE, **data)

    workload = opened(validationSplit="test")
    assert samples_of(workload) == ["user:a|⟦b</s>⟧", 'user:c|⟦f{"a": null}</s>⟧']
    assert len(workload.validation_samples()) == 1
    assert (
        samples_of(opened(split="test")) == samples_of(opened("saved/test")) == ["user:e|⟦f</s>⟧"]
    )
    with pytest.raises(JobError, match="no split 'dev', only train, test"):
        opened(split="dev")
    with pytest.raises(JobError, match="no split 'test', because it is not a saved dataset with"):
        opened("saved/train", validationSplit="test")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize("key", ["label", "kto_tag"])
def test_answers_labelled_false_are_skipped_and_counted(read, notices, name, key):
    for good, bad, expected in [
        (turns("a", "b"), turns("a", "c"), "user:a|⟦b</s>⟧"),
        ({"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "c"}, "a⟦b</s>⟧"),
    ]:
        records = [good | {key: True}, bad | {key: False}, bad | {key: False}]
        assert read(FILE_FORMATS[name](records), name) == [expected]
        assert list(notices) == ["RecordsSkipped"]
        assert re.match("2 of 3 records .* label is false", notices.pop("RecordsSkipped"))


PAIR = {"chosen": "b", "rejected": "c"}
WITH_IMAGE = [{"type": "image"}, {"type": "text", "text": "a"}]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (PAIR, "are preference pairs"),
        (PAIR | {"prompt": "a"}, "are preference pairs"),
        (PAIR | {"prompt": [user("a")]}, "are preference pairs"),
        (PAIR | {"instruction": "a"}, "are preference pairs"),
        (PAIR | turns("a", "b", "c"), "are preference pairs"),
        (turns("a", "b") | {"images": ["cat.png"]}, "have images"),
        (turns(WITH_IMAGE, "b"), "have images"),
        ({"prompt": "a", "completion": "b", "audio": "a.wav"}, "have images, video or audio"),
        ({"prompt": "a", "completion": "b", "system": "s"}, "have `system`"),
        (
            {"messages": [user("a"), assistant("b", reasoning="c")]},
            "have reasoning that the chat template drops",
        ),
    ],
)
def test_a_record_that_would_lose_something_is_refused_unless_allowed(
    read, notices, record, problem
):
    records = [turns("x", "y"), record]
    with pytest.raises(JobError, match=f"a.jsonl, line 2: records such as this one {problem}") as e:
        read(records)
    assert "set gpt.data.allowDropped" in str(e.value)
    assert read(records, allowDropped=True)[0] == "user:x|⟦y</s>⟧"
    assert any(re.match(f"1 of 2 records in gpt.data {problem}", m) for m in notices.values())


def test_a_dropped_call_is_not_learnt_as_an_empty_answer(read):
    calling = [user("a"), assistant("", tool_calls=[call("f")]), result("2", "f"), assistant("b")]
    (sample,) = read([{"messages": calling}], chatTemplate=CHATML, allowDropped=True)
    assert re.findall("⟦.*?⟧", sample) == ["⟦b<|im_end|>⟧"]


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        (turns("a", "b") | PAIR, "FieldsIgnored", "a field `rejected`"),
        (turns("a", "b") | {"label": 0}, "FieldsIgnored", "a field `label`"),
        (turns("a", "b") | {"reasoning": "c"}, "FieldsIgnored", "a field `reasoning`"),
        (turns("a", "b") | {"response": "c"}, "FieldsIgnored", "a field `response`"),
        ({"text": "ab", "label": False}, "FieldsIgnored", "a field `label`"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "FieldsIgnored", "neither 0 nor 1"),
        (said(("usr", "a"), ("gpt", "b")), "UnknownRole", "the role 'usr'"),
    ],
)
def test_a_field_that_is_ignored_is_named(read, notices, record, reason, message):
    assert len(read([record])) == 1
    assert re.match(rf"1 of 1 records .*{message}.*a\.jsonl, line 1", notices[reason])


def test_a_completion_has_one_bos(open_data):
    tokenizer_with_bos().save_pretrained(open_data.storage / "bos")
    records = [{"prompt": prompt, "completion": "b"} for prompt in ("a", "<bos>a")]
    assert samples_of(open_data({"a.jsonl": jsonl(*records)}, "bos")) == ["<bos>a⟦b<eos>⟧"] * 2


def test_the_jobs_template_arguments_yield_to_a_records(read):
    records = [turns("a", "b"), turns("a", "b") | {"chat_template_kwargs": {"think": False}}]
    expected = ["Thinkuser:a|⟦b</s>⟧", "user:a|⟦b</s>⟧"]
    assert read(records, templateArguments={"think": True}) == expected


def test_a_model_that_cannot_stop_is_warned_of(open_data, notices):
    files = {"a.jsonl": jsonl(turns("a", "b"))}
    open_data(files, chatTemplate="{% for m in messages %}{{ m.content }}\n{% endfor %}")
    assert "answers that no token ends" in notices["NoStopToken"]
    workload = open_data(files, "words", chatTemplate=CHATML.replace("im_end", "over"))
    assert "<|over|>, which is not one of the tokenizer's tokens" in notices["NoStopToken"]
    assert samples_of(workload)[0].endswith("⟦b</s>⟧")


def test_long_conversations_are_truncated_or_dropped_and_counted(open_data, notices):
    files = {"a.jsonl": jsonl(turns("a", "b"), turns("a", "b" * 20), turns("a" * 20, "b"))}
    workload = open_data(files, "words", chatTemplate=TEMPLATE, sequenceLength=10)
    assert samples_of(workload) == ["user:a|⟦b</s>⟧", "user:a|⟦bbbb⟧"]
    assert re.search("Of 3 .* 1 are truncated .* 1 are dropped", notices["ConversationsCut"])
    described = workload.describe_data()["gpt.data"]
    assert (described["trainedTokens"], described["trainedTokensCut"]) == (6, 19)
    assert [described["lengths"][name] for name in ("min", "median", "max")] == [8, 27, 27]
