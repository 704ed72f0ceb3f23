import json

import pytest

import tiny
from paceline.seqpack import InputError, Prompt, read_prompts

USER = {"role": "user", "content": "Où?"}
SYSTEM = {"role": "system", "content": "Be brief."}
ASSISTANT = {"role": "assistant", "content": "Here."}


def read(tmp_path, content):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.messages for prompt in read_prompts(path)]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"question": "Où?", "answer": "Here."}, [USER]),
        ({"prompt": "Où?", "system": "Be brief."}, [SYSTEM, USER]),
        ({"prompt": [SYSTEM, USER]}, [SYSTEM, USER]),
        ({"instruction": "Où?", "input": ""}, [USER]),
        ({"instruction": "Sort.", "input": "2 1"}, [{"role": "user", "content": "Sort.\n\n2 1"}]),
        ({"messages": [USER, ASSISTANT, USER, ASSISTANT]}, [USER, ASSISTANT, USER]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Où?"}]}]}, [USER]),
        ({"messages": None, "question": "Où?"}, [USER]),
    ],
)
def test_each_row_shape_gives_the_conversation_before_the_answer(tmp_path, row, messages):
    assert read(tmp_path, json.dumps(row)) == [messages]


ROW = json.dumps({"question": "Où?"}, ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        f"{ROW}\r\n\r\n{ROW}\r\n \n",
        f"{ROW}\n{ROW}".encode("utf-8-sig"),
        f"{ROW}\n{ROW}".encode("utf-16"),
        json.dumps([{"question": "Où?"}] * 2, indent=2),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [[USER], [USER]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("[]\n", "is empty"),
        (f'{ROW}\n\n{{"query": "x"}}', r"line 3 has the fields \['query'\]"),
        (f'[{ROW}, "x"]', "item 2 has no fields"),
        (f"{ROW}\nquestion,answer", "line 2, column 1: not valid JSON"),
        (ROW.encode("cp1252"), "not UTF-8"),
        ('{"question": 7}', "expected text"),
        ('{"question": " "}', "no text from the user"),
        ('{"messages": ["hello"]}', "role and content"),
        (json.dumps({"messages": [ASSISTANT]}), "no text from the user"),
    ],
)
def test_a_bad_file_gets_its_place_and_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_tokens_are_the_chat_templates():
    tokenizer = tiny.tokenizer()
    expected = tokenizer.apply_chat_template([SYSTEM, USER], add_generation_prompt=True)
    assert Prompt([SYSTEM, USER]).encode(tokenizer) == expected["input_ids"]


def test_a_conversation_that_the_template_rejects_is_named():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(InputError, match=r"line 9 .* Roles must alternate"):
        Prompt([USER], origin="line 9").encode(tokenizer)
