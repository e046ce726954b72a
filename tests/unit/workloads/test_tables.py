"""Text files and tables: encodings, quotes, and rows that are streamed."""

import codecs
import csv
import dataclasses
import gzip
import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from deepspeed_trainer.config.forecast import ForecastData
from deepspeed_trainer.data import tables
from deepspeed_trainer.data.fields import read_inputs
from deepspeed_trainer.data.sources import local_source
from deepspeed_trainer.data.text_files import read_blocks
from dsjob_runtime.failures import JobError
from tests.tables import forecast, readings
from tests.training import open_workload

ROWS = [[f"crème brûlée n° {n}", "très bon" if n % 3 else "raté"] for n in range(1200)]
CLEAN = "text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS)
KNOWN = ("text", "label", "instruction", "input", "output")


@pytest.fixture
def saved(tmp_path):
    def save(contents, name="t.csv", encoding=None):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return local_source("bert.data.path", tmp_path / name, encoding)

    return save


def in_memory(source):
    return tables.read_table(source, "text").cells.to_numpy().tolist()


def streamed(source):
    return [list(row.values()) for _, row in tables.read_rows(source, KNOWN)]


both_readers = pytest.mark.parametrize("read", [in_memory, streamed])


@both_readers
@pytest.mark.parametrize(
    ("contents", "warned"),
    [
        (CLEAN.encode(), None),
        (CLEAN.encode("utf-8-sig"), None),
        (CLEAN.replace("\n", "\r").encode(), None),
        (CLEAN.replace(",", ", ").encode(), None),
        (f"Reviews\n\n{CLEAN},\n\n{CLEAN[:11]}".encode(), None),
        (CLEAN.encode("cp1252"), "cp1252"),
        (gzip.compress(CLEAN.encode("cp1252")), "cp1252"),
        (CLEAN.encode("utf-16"), "utf-16"),
        (codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), "utf-16"),
        (CLEAN.encode("utf-32"), "utf-32"),
    ],
    ids=range(10),
)
def test_any_encoding_but_utf_8_is_named_in_a_warning(saved, notices, read, contents, warned):
    assert read(saved(contents)) == ROWS
    assert bool(notices) == bool(warned)
    if warned:
        assert f"t.csv is not valid UTF-8, and is read as {warned}" in notices["EncodingDetected"]


@both_readers
def test_windows_1252_is_found_after_a_long_ascii_start(saved, read):
    contents = "text,label\n" + f"{'a' * 2000},b\n" * 600 + "café,c\n"
    assert read(saved(contents.encode("cp1252")))[-1] == ["café", "c"]


@pytest.mark.parametrize("text", ["╔═╗ ¤¤ ±±±", "Ã©Ã¨", "😊😊", "# coding: cp1252 é"])
def test_valid_utf_8_is_never_read_as_anything_else(saved, notices, text):
    assert in_memory(saved(f"text\n{text}\n")) == [[text]]
    assert not notices


@both_readers
@pytest.mark.parametrize("encoding", ["shift_jis", "cp1251", "utf-16-le", "UTF8"])
def test_an_encoding_that_is_set_is_used_without_a_warning(saved, notices, read, encoding):
    source = saved("text,label\nжди,да\n".encode(encoding), encoding=encoding)
    assert read(source) == [["жди", "да"]]
    assert "".join(read_blocks(source)) == "text,label\nжди,да\n"
    assert not notices
    assert source.stamp() != dataclasses.replace(source, encoding=None).stamp()


def test_a_workload_reads_its_table_in_the_encoding_that_is_set(tmp_path):
    table = readings().replace({"wind": {"Föhn": "фён"}})
    table.to_csv(tmp_path / "table.csv", index=False, encoding="cp1251")
    workload = open_workload("forecast", forecast(data={"encoding": "cp1251"}), tmp_path)
    assert workload.training_samples().encoding.categories == [["calm", "ne", "фён"]]


def test_predict_names_its_own_option(saved, capsys):
    path = saved("text\nжди\n".encode("cp1251")).path
    assert list(read_inputs(path, ["text"], "cp1251")) == [["жди"]]
    assert not capsys.readouterr().err
    list(read_inputs(path, ["text"]))
    assert "is read as cp1252. Set --encoding" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["utf-9", "base64", "undefined"])
def test_an_encoding_must_be_a_text_codec(name):
    with pytest.raises(ValidationError, match="name of a text encoding"):
        ForecastData.model_validate({"path": "a", "target": "b", "encoding": name})


@both_readers
@pytest.mark.parametrize("row", [7, 1100])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (b"\xff,", "byte 0xff is not UTF-8 text.*data.encoding"),
        (b',"', "a quote opens a cell, and none closes it"),
        (b',"x"y', "a quote opens a cell, and none closes it"),
        (b"", "it has 1 cell"),
        (b",x,", "it has 3 cell"),
        (b",x" * 40, "it has more cells than the header's 2"),
    ],
    ids=["byte", "quote", "text-after-quote", "short", "long", "very-long"],
)
def test_damage_is_refused_with_its_line(saved, read, row, damage, message):
    contents = CLEAN.encode().replace(b" %d," % row, b" %d" % row + damage)
    contents = contents.replace(" 3,raté".encode(), b' 3,"two\nlines"')
    with pytest.raises(JobError, match=f"t.csv, line {row + 3}: {message}"):
        read(saved(contents))


@both_readers
@pytest.mark.parametrize("row", [0, 1, 2])
def test_an_unclosed_quote_does_not_end_at_a_later_quoted_cell(saved, read, row):
    lines = ["a,b\n"] * 5 + ['c,"d"\n']
    lines[row] = 'a,"b\n'
    with pytest.raises(JobError, match=f"line {row + 2}: a quote opens a cell"):
        read(saved("text,label\n" + "".join(lines)))


def test_a_stray_byte_among_the_first_accents_gets_a_warning(saved, notices):
    contents = CLEAN.encode().replace(b" 0,", b" 0\xff,")
    in_memory(saved(contents))
    assert "t.csv is not valid UTF-8" in notices["EncodingDetected"]
    with pytest.raises(JobError, match="line 2: byte 0xff"):
        in_memory(saved(contents, encoding="utf-8"))


@both_readers
def test_a_single_column_may_hold_any_delimiter(saved, read):
    cells = ["one; two", "three, four", "a|b", "c\td"]
    contents = "\n".join(["text", *cells, '"five;\n""six"""'])
    assert read(saved(contents)) == [[cell] for cell in [*cells, 'five;\n"six"']]


@both_readers
def test_quotes_in_a_tsv_are_text_unless_they_quote_cells(saved, read):
    literal = 'text\tlabel\n"open\ta\n"Yes," she said\tb\n\n'
    assert read(saved(literal, "t.tsv")) == [['"open', "a"], ['"Yes," she said', "b"]]
    quoted = 'text\tlabel\r\n"say ""hi"""\t"a"\r\n'
    assert read(saved(quoted, "t.tsv")) == [['say "hi"', "a"]]


def test_a_table_in_memory_allows_spaces_around_quotes(saved):
    assert in_memory(saved('text,label\r\n "a,\r\nb" , "c" \r\n')) == [["a,\nb", "c"]]


def test_streamed_rows_have_locations_and_known_spellings(saved):
    contents = 'Export\n, Instruction ,OUTPUT,My Notes\n0,NA," 007\n",\n\n1,b, 1.0,x\n'
    assert list(tables.read_rows(saved(contents), KNOWN)) == [
        ("line 3", {"instruction": "NA", "output": " 007\n", "My Notes": ""}),
        ("line 6", {"instruction": "b", "output": " 1.0", "My Notes": "x"}),
    ]
    with pytest.raises(JobError, match="2 columns named 'text'"):
        tables.read_rows(saved("text,Text\na,b\n"), KNOWN)


@pytest.mark.parametrize(
    "contents",
    ["", "a,b\n1,2\n", "id,kind\n1,text\n2,image\n", 'a,b\n1,"see\n|input|output|x|\n"\n'],
)
def test_data_that_looks_like_a_known_column_is_no_header(saved, contents):
    assert tables.read_rows(saved(contents), KNOWN) is None


CELLS = st.lists(st.sampled_from([*'ab é,;|\t"\n\r\\#', "NA", "input", "1.0"])).map("".join)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), max_size=5), st.sampled_from(",;\t|"))
def test_streamed_cells_are_exactly_those_written(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["instruction", "output"], *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert streamed(local_source("", path)) == [row for row in rows if "".join(row).strip()]


def test_streaming_takes_no_more_memory_for_more_rows(saved, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    peaks = []
    for count in (3000, 12_000):
        source = saved("text,label\n" + f"{'a' * 1000},b\n" * count)
        tracemalloc.start()
        assert sum(1 for _ in tables.read_rows(source, KNOWN)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
