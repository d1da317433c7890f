"""Prompt files in every format, as people save them."""

import csv
import gzip
import io
import json
import sys
import time

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rota
from rota import RotaError
from rota.data.fields import Keys
from rota.data.records import read_records

CLEAN = [("Café, or “tea”?", "2.5"), ('Say "1; 2"\nand stop', "1200")]


def read(folder, name, content, keys=None):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_records(str(folder / name), "train_file", keys)


def pairs(records):
    return [(record.instruction, record.label) for record in records]


def table(rows, delimiter=",", header=("prompt", "label"), **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows([header, *rows])
    return text.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff\x1a"), min_size=1).map(lambda t: f"Q{t}")
ROWS = st.lists(st.tuples(TEXTS, st.integers(-999, 10**9).map(str)), min_size=1, max_size=5)
WRITERS = {
    "a.json": lambda rows: json.dumps(
        [{"prompt": p, "label": json.loads(x)} for p, x in rows], indent=1, ensure_ascii=False
    ),
    "b.json": lambda rows: "\n\n".join(json.dumps({" Question": p, "ANSWER": x}) for p, x in rows),
    "c.csv": table,
    "d.csv": lambda rows: "My set;\n;\n" + table(rows, ";", header=(" Prompt ", "Label")) + ";\n",
    "e.tsv": lambda rows: table(rows, "\t"),
    "f.txt": lambda rows: table(rows, "\t", quoting=csv.QUOTE_ALL),
}


@given(
    ROWS,
    st.sampled_from(list(WRITERS)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    st.booleans(),
    st.booleans(),
)
def test_any_records_come_back_from_any_way_of_saving_them(tmp_path_factory, rows, name, encoding, crlf, packed):
    data = WRITERS[name](rows).replace("\r\n", "\n").replace("\n", "\r\n" if crlf else "\n").encode(encoding)
    name, data = (f"{name}.gz", gzip.compress(data)) if packed else (name, data)
    assert pairs(read(tmp_path_factory.getbasetemp(), name, data)) == rows


@given(st.sampled_from(list(WRITERS)), st.integers(0, 150), st.integers(0, 9), st.binary(max_size=4))
def test_any_damage_gives_records_or_an_error_that_names_the_file(tmp_path_factory, name, at, lost, added):
    data = WRITERS[name](CLEAN).encode()
    try:
        outcome = read(tmp_path_factory.getbasetemp(), name, data[:at] + added + data[at + lost :])[0].where
    except RotaError as error:
        outcome = str(error)
    assert name in outcome


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(CLEAN).encode("cp1252")),
        ("a.CSV", "sep=;\r\n" + table([(CLEAN[0][0], "2,5"), (CLEAN[1][0], "1.200")], ";")),
        ("a.csv", table([(CLEAN[0][0], "2,5"), (CLEAN[1][0], "1\u00a0200")])),
        (
            "a.csv",
            table(
                [(0, *CLEAN[0], ""), ("", "prompt", "label", ""), (1, *CLEAN[1], "")],
                header=("", "prompt", "label", ""),
            ),
        ),
        (
            "a.parquet",
            parquet(
                [{"prompt": [{"role": "user", "content": p}], "reward_model": {"ground_truth": x}} for p, x in CLEAN]
            ),
        ),
        (
            "a.json",
            json.dumps(
                {"canary": "x", "examples": [{"problem": p, "answer": float(x) if "." in x else [x]} for p, x in CLEAN]}
            ),
        ),
        ("a.jsonl", b"".join(json.dumps({"prompt": p, "label": x}).encode("utf-8-sig") + b"\n" for p, x in CLEAN)),
        ("data", WRITERS["b.json"](CLEAN)),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_files_as_they_come(tmp_path, name, content):
    assert pairs(read(tmp_path, name, content)) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.txt",
            "Question, please \r\n\r\n[1] One\u2028two\n",
            [("Question, please", None), ("[1] One\u2028two", None)],
        ),
        ("a.csv", "prompt\nOne, two\nThree", [("One, two", None), ("Three", None)]),
        ("a.tsv", 'prompt\tlabel\n"Hi" she said\t3', [('"Hi" she said', "3")]),
        ("a.csv", "problem;answer\nRoots?;1,2\nHalf?;\\frac12", [("Roots?", "1,2"), ("Half?", "\\frac12")]),
        ("a.csv", 'prompt,label\nQ,"1,200"', [("Q", "1,200")]),
    ],
)
def test_text_that_only_looks_like_structure_is_kept(tmp_path, name, content, expected):
    assert pairs(read(tmp_path, name, content)) == expected


def test_a_reward_function_finds_a_tables_columns_by_their_plain_names(tmp_path):
    (record,) = read(tmp_path, "a.csv", "Prompt; Gold Value \nQ;2,5", Keys(label_key="gold value"))
    assert (record.label, record.fields["gold_value"], record.fields["Gold Value"]) == ("2.5",) * 3
    assert rota.grade("gsm8k", "2.50", record.label).correct


def test_what_is_skipped_or_assumed_is_said(tmp_path, messages):
    records = read(tmp_path, "a.csv", f"Sums\n\n{table(CLEAN)}".encode("cp1252"))
    assert [record.where.rpartition(" ")[2] for record in records] == ["4", "5"]
    assert "Windows-1252. Check line 4" in messages[0]
    assert "skipped: 'Sums'" in messages[1]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", 'prompt,label\nQ,"1,2"', "line 2: the label '1,2' is read with a decimal comma"),
        ("a.csv", "prompt;label\nQ;1,250\nR;none", "line 2: the label '1,250' is read as it stands"),
        ("a.txt", "id,prompt\n1,Q", "If line 1 is a table's header"),
    ],
)
def test_a_doubtful_reading_is_said(tmp_path, name, content, warning, messages):
    read(tmp_path, name, content)
    assert [warning in text for text in messages] == [True]


def test_a_folder_or_a_glob_is_read_in_the_order_of_its_numbers(tmp_path, messages):
    for name, content in {
        "p-10.txt": "C",
        "p-2.csv": "prompt\nB",
        "p-1.jsonl": '{"prompt": "A"}',
        "README.txt": "x",
    }.items():
        (tmp_path / name).write_text(content)
    for source in tmp_path, tmp_path / "p-*":
        assert [r.instruction for r in read_records(str(source), "train_file")] == ["A", "B", "C"]
    assert ["README.txt" in note for note in messages] == [True]
    with pytest.raises(RotaError, match="has no prompt files"):
        read_records(f"{tmp_path}/*.parquet", "train_file")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,gold\nQ,1", "line 1: no header names a prompt's column.*--prompt_key"),
        ("a.csv", "prompt,label\nQ,1\nOne, two,2", "line 3: the row has 3 cells"),
        ("a.csv", "prompt,label,\nOne, two,2", "line 2: the row has 3 cells"),
        ("a.csv", 'prompt,label\n"Q,1\nR,2', "line 2: a quote in this row is not closed"),
        ("a.csv", 'prompt\n"Q\nR', "line 2: a quote"),
        ("a.tsv", 'prompt\tlabel\n"Hi\t1\nQ\t2\nHe is 5"\t3', "line 2: this could be one row"),
        ("a.csv", "prompt,Prompt\nQ,R", "line 1: two columns are named"),
        ("a.csv", "prompt,label\n,1", "line 2: the record has no prompt"),
        ("a.csv", "prompt;label\nQ;7\nR;1,250", "line 3: the label '1,250' could be a decimal"),
        ("a.csv", "prompt;label\nQ;2.5\nR;2,5", "line 3: the label '2,5' has a decimal comma, but .*line 2"),
        ("a.csv", "prompt\né\n".encode() + b"\xe9", "line 3: this is not text in one encoding"),
        ("a.jsonl", '{"prompt": "Q", "prompt": "R"}', "line 1: 'prompt' is given twice"),
        ("a.jsonl", '{"prompt": "Q", "question": "R"}', "line 1: .* hold different prompts.*--prompt_key"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "Q"}')[:-6], "damaged gzip"),
        ("a.parquet", parquet([{"prompt": "Q"}])[:-9], "not a whole Parquet file"),
        ("a.xlsx", b"PK\x03\x04\0", "Save the sheet as CSV"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.yaml", "- prompt: Q", "neither JSON nor a table"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_is_broken_or_ambiguous_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(RotaError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_parquet_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(RotaError, match="pip install 'pyarrow>="):
        read(tmp_path, "a.parquet", b"")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.json", lambda: '{"prompt": "Q", "x": ' + "[" * 65 + "]" * 65 + "}"),
        ("b.json", lambda: "[" * 10**6),
        ("c.json", lambda: json.dumps({"prompt": "Q" * 4_000_001})),
        ("d.json", lambda: '{"prompt": "Q", "label": ' + "9" * 10**6 + "}"),
        ("e.csv", lambda: 'prompt,label\n"' + "Q\n" * 10**7),
        ("f.txt", lambda: "Q" * 10**7),
        ("g.txt.gz", lambda: gzip.compress(b"Q" * 2**24) * 500),
    ],
)
def test_limits_are_refused_quickly(tmp_path, name, make):
    content, started = make(), time.process_time()
    with pytest.raises(RotaError, match=f"{name}.*limit"):
        read(tmp_path, name, content)
    assert time.process_time() - started < 5


@pytest.mark.parametrize("name", ["a.json", "b.json", "c.csv"])
def test_loading_takes_linear_time(tmp_path, name):
    def seconds(count):
        content = WRITERS[name]([(f"What is {n}?", str(n)) for n in range(count)])
        started = time.process_time()
        assert len(read(tmp_path, name, content)) == count
        return time.process_time() - started

    assert seconds(100_000) < 20 * 3 * seconds(5000)


@pytest.mark.parametrize("above", ["", "Levels\n\n", "Levels;;\n", "# Exported: today;# Source: me\n"])
def test_a_table_for_an_environment_needs_no_known_column(tmp_path, above):
    (tmp_path / "levels.csv").write_text(f"{above}low;secret;theme\n470;473;sea, sky, sun, sand\n120;128;\n")
    records = read_records(str(tmp_path / "levels.csv"), "train_file", Keys(prompt_is_optional=True))
    assert [list(record.fields.items()) for record in records] == [
        [("low", "470"), ("secret", "473"), ("theme", "sea, sky, sun, sand")],
        [("low", "120"), ("secret", "128"), ("theme", "")],
    ]


def test_a_table_for_an_environment_needs_a_header(tmp_path):
    (tmp_path / "levels.csv").write_text("470,473\n120,128\n")
    with pytest.raises(RotaError, match="has no header"):
        read_records(str(tmp_path / "levels.csv"), "train_file", Keys(prompt_is_optional=True))
