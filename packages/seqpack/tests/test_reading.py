"""Files and row shapes, against the tokens of the same chat written out by hand."""

import gzip
import io
import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from paceline.seqpack import InputError, Prompt, load_examples, read_prompts, stream_prompts
from paceline.seqpack.data import json_rows
from paceline.seqpack.data.limits import MOST_CHARACTERS

TOKENIZER = tiny.tokenizer()
Q, A = 'Où; "là",\nici?', "42"
USER, ASSISTANT = {"role": "user", "content": Q}, {"role": "assistant", "content": A}
SYSTEM = {"role": "system", "content": "Be brief."}
ROW = json.dumps({"prompt": Q, "completion": A}, ensure_ascii=False)
CELL = '"Où; ""là"",\nici?"'


def write(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def read(data, **options):
    examples = load_examples(data, TOKENIZER, **options)
    return [(e.input_ids.tolist(), TOKENIZER.decode(e.input_ids[e.loss_mask])) for e in examples]


def chat(*messages, trained=A + "<|end|>"):
    return TOKENIZER.apply_chat_template(list(messages))["input_ids"], trained


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [SYSTEM, USER, ASSISTANT]}, chat(SYSTEM, USER, ASSISTANT)),
        (
            {"messages": [USER | {"content": [{"type": "text", "text": Q}]}, ASSISTANT]},
            chat(USER, ASSISTANT),
        ),
        (
            {
                "conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}],
                "system": "Be brief.",
            },
            chat(SYSTEM, USER, ASSISTANT),
        ),
        ({"Messages": [{"Role": "User", "Content": Q}, ASSISTANT]}, chat(USER, ASSISTANT)),
        ({"messages": None, "question": Q, "answer": 42}, chat(USER, ASSISTANT)),
        ({"instruction": Q, "input": "", "output": A, "text": "x"}, chat(USER, ASSISTANT)),
        (
            {"instruction": "a", "input": "b", "output": A},
            chat(USER | {"content": "a\n\nb"}, ASSISTANT),
        ),
        (
            {"input": Q, "output": A, "history": [[Q, A]]},
            chat(*[USER, ASSISTANT] * 2, trained="42<|end|>" * 2),
        ),
        (
            {"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]},
            chat(*[USER, ASSISTANT] * 2),
        ),
        ({"messages": [USER], "completion": A}, chat(USER, ASSISTANT)),
        ({"messages": [USER, ASSISTANT | {"train": False}]}, chat(USER, ASSISTANT, trained="")),
        ({"turns": [Q, "And then?"]}, chat(USER, trained="")),
        ({"prompt": Q, "completion": ""}, chat(USER, trained="")),
        ({"text": Q}, (TOKENIZER.encode(Q + "<|end|>"), Q + "<|end|>")),
        ({"input_ids": [32, 33]}, ([32, 33], "AB")),
        (
            {"input_ids": [32, 33, 0], "labels": [-100, 33, 0], "attention_mask": [1, 1, 0]},
            ([32, 33], "B"),
        ),
        ({"input_ids": [32, 33], "completion_mask": [0, 1], "loss_mask": [1, 1]}, ([32, 33], "B")),
    ],
)
def test_each_row_shape_needs_no_flags(tmp_path, row, expected):
    assert read(write(tmp_path, "rows.jsonl", json.dumps(row))) == [expected]


SAVED = {
    "crlf.jsonl": f"{ROW}\r\n\r\n{ROW}\r\n \n",
    "joined.jsonl": f"{ROW}\n".encode("utf-8-sig") * 2,
    "powershell.JSON": f"{ROW}\n{ROW}".encode("utf-16"),
    "list.jsonl": json.dumps([json.loads(ROW)] * 2, indent=2),
    "small.jsonl.gz": gzip.compress(f"{ROW}\n{ROW}".encode()),
    "clean.csv": f"prompt,completion\n{CELL},42\n{CELL},42",
    "excel.csv": f"Prompt; Completion;\n{CELL};42;\n;;\n{CELL};42;\n".replace("\n", "\r\n").encode(
        "utf-8-sig"
    ),
    "typed.csv": f'prompt, completion\n{CELL}, 42\n{CELL}, "42"',
    "parts.csv": "prompt,completion\n"
    + (CELL + ',"[{""role"": ""assistant"", ""content"": ""42""}]"\n') * 2,
    "named.csv": f"sep=;\n\nprompt;completion\n{CELL};42\n{CELL};42",
    "index.tsv": f"\n\tprompt\tcompletion\n0\t{CELL}\t42\n1\t{CELL}\t42".encode("utf-16"),
    "cells.csv": "messages\n"
    + ('"' + json.dumps([USER, ASSISTANT]).replace('"', '""') + '"\n') * 2,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(write(tmp_path, name, SAVED[name])) == [chat(USER, ASSISTANT)] * 2


def test_a_text_file_has_one_document_a_line(tmp_path):
    path = write(tmp_path, "a.txt", "One\r\n\r\nTwo\u2028lines".encode("utf-8-sig"))
    assert [text for _, text in read(path)] == ["One<|end|>", "Two\u2028lines<|end|>"]


def test_arrows_padding_of_objects_with_nulls_is_taken_out(tmp_path):
    def row(arguments):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [USER, call]}

    rows = [row({"a": 1}), row({"b": "x"})]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    splits = {name: datasets.Dataset.from_list(rows) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    expected = read(write(tmp_path, "rows.json", json.dumps(rows)))
    assert read(tmp_path / "rows.parquet") == read(tmp_path / "saved") == expected


def test_folders_globs_and_hub_names_stand_for_their_files(tmp_path, monkeypatch):
    for name in ["b.txt", "sub/a.txt", "README.txt", ".hidden/c.txt"]:
        write(tmp_path, name, name)
    assert [p.text for p in read_prompts(tmp_path)] == ["b.txt", "sub/a.txt"]
    assert [p.text for p in read_prompts([f"{tmp_path}/**/a.*", tmp_path / "sub"])] == ["sub/a.txt"]

    datasets.Dataset.from_list([json.loads(ROW)]).save_to_disk(tmp_path / "hub")
    hub = {("org/set", "main", "test"): datasets.load_from_disk(tmp_path / "hub")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name, split: hub[*name, split])
    assert read("org/set:main:test") == [chat(USER, ASSISTANT)]
    with pytest.raises(InputError, match="No such file"):
        read("data/misspelt.jsonl")


def test_unused_columns_and_empty_texts_are_counted(tmp_path):
    rows = [{"question": Q, "instruction": "x", "answer": A, "text": "y", "id": 1}, {"text": " "}]
    assert load_examples(write(tmp_path, "a.json", json.dumps(rows)), TOKENIZER).notes == {
        "Rows read from `question` whose `instruction` is not used": 1,
        "Rows read from `question` whose `text` is not used": 1,
        "Rows of empty text, left out": 1,
    }


def test_other_columns_are_mapped(tmp_path):
    path = write(tmp_path, "a.json", json.dumps({"Our Q": Q, "text": A, "messages": [SYSTEM]}))
    assert read(path, columns={"prompt": "our q", "completion": "text"}) == [chat(USER, ASSISTANT)]
    with pytest.raises(InputError, match="No row has the column 'txet'"):
        read(path, columns={"prompt": "our q", "completion": "txet"})
    with pytest.raises(InputError, match="no field 'query'"):
        read(path, columns={"query": "text"})


BROKEN = [
    ("a.jsonl", "", "is empty"),
    ("a.json", "[]\n", "is empty"),
    ("a.csv", "prompt,completion\n", "is empty"),
    ("a.xlsx", "x", "no known type"),
    ("a.parquet", "x", "Cannot read"),
    ("a.jsonl.gz", gzip.compress(ROW.encode())[:-12], "Cannot read"),
    ("a.jsonl", ROW.encode("cp1252"), "not UTF-8"),
    ("a.jsonl", f'{ROW}\n\n{{"query": "x"}}', r"line 3 has the columns \['query'\].*--column"),
    ("a.json", f'[{ROW},\n"x"]', r"item 2 \(line 2\) has no fields"),
    ("a.json", f"[{ROW}, {ROW}", "not valid JSON"),
    ("a.jsonl", f"{ROW}\n{ROW[:-1]}\n{ROW}", "line 2: not valid JSON"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: not valid JSON"),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1 has half of a character"),
    ("a.jsonl", '{"prompt": " ", "completion": "x"}', "line 1 has .* empty"),
    ("a.jsonl", '{"prompt": "a", "Prompt": "b"}', "differ only in case"),
    ("a.jsonl", '{"messages": ["hello"]}', "role and content"),
    ("a.jsonl", '{"messages": [{"role": "user", "txt": "a"}]}', "role and content"),
    ("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', "role 'narrator'"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": null}]}', "has no content"),
    ("a.jsonl", '{"prompt": [{"type": "image"}]}', "expected text"),
    ("a.jsonl", '{"input_ids": [1, 258]}', "outside 0 to 257"),
    ("a.jsonl", '{"input_ids": [1.5]}', "whole numbers"),
    ("a.jsonl", '{"input_ids": [1, 2], "labels": [2, -100]}', "unshifted"),
    ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "but 1 in labels"),
    ("a.csv", f"prompt,completion\n{CELL},b\nc,d,e", "row 3 has 3 cells"),
    ("a.csv", "prompt,prompt\na,b", "each column once"),
    ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f', "row 3: not valid CSV"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_gets_its_place_and_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read(write(tmp_path, name, content), cache=tmp_path / "cache")
    assert str(tmp_path / name) in str(caught.value)
    assert not list((tmp_path / "cache").glob("*/*"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt", "a.parquet"])
def test_a_row_past_the_limit_is_refused(tmp_path, name):
    text = "a" * (MOST_CHARACTERS + 1)
    path = write(tmp_path, name, json.dumps({"text": text}) if "json" in name else f"text\n{text}")
    if "parquet" in name:
        pq.write_table(pa.table({"text": [text]}), path)
    with pytest.raises(InputError, match=r"(line|row) [12] is over the limit"):
        read(path)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3)), st.integers(1, 9), st.booleans())
def test_json_reads_the_same_wherever_the_window_ends(rows, block, as_list):
    text = json.dumps(rows, indent=1) if as_list else "\n".join(map(json.dumps, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)
        assert [row for _, row in json_rows.json_rows(io.StringIO(text), "a")] == rows


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_ten_times_the_rows_take_no_more_memory(tmp_path, name):
    def peak(count):
        rows = ["a" * 1000] * count
        text = (
            json.dumps([{"text": r} for r in rows])
            if "json" in name
            else "\n".join(["text", *rows])
        )
        path = write(tmp_path, name, text)
        tracemalloc.start()
        assert sum(1 for _ in stream_prompts(path)) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(300) * 1.5 > peak(3000)


def test_prompts_end_before_the_closing_answer_and_at_the_limit(tmp_path):
    rows = [{"messages": [USER, ASSISTANT] * 2}, {"messages": [ASSISTANT]}]
    path = write(tmp_path, "a.json", json.dumps(rows))
    [prompt] = read_prompts(path, limit=1)
    expected = TOKENIZER.apply_chat_template([USER, ASSISTANT, USER], add_generation_prompt=True)
    assert prompt.encode(TOKENIZER) == expected["input_ids"]
    assert prompt.text == Prompt.from_text(Q).text
    with pytest.raises(InputError, match=r"item 2 .* no text from the user"):
        read_prompts(path)
