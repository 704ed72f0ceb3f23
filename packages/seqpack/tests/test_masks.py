"""The loss mask, against generation tags that Paceline's copy of each template lacks."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tiny
from paceline.seqpack import InputError, load_examples

CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TEMPLATES = {
    "plain": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}" + CALLS + "<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    # Drops the reasoning of turns before the user's last, and opens a block when it prompts.
    "reasoning": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% set current = 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "{% if current %}<think>{% endif %}{% generation %}"
        "{% if current %}{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}"
        + CALLS
        + "<|end|>{% endgeneration %}{% else %}{{ m.content | trim }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}"
    ),
    # Has no header for the assistant, moves the tools to the last question, and quotes results.
    "brackets": (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}" + CALLS + "<|end|>{% endgeneration %}"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content | tojson }}{{ loop.index }}[/RESULT]"
        "{% else %}{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "{{ tools | tojson }}{% endif %}[ASK]{{ m.content }}[/ASK]{% endif %}{% endfor %}"
    ),
    # Ends calls, the last answer and earlier answers in three ways, and uses one inside a turn.
    "channels": (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}{% generation %}"
        "{% if m.thinking %}:think {{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "{% if m.tool_calls %}" + CALLS + "<|call|>{% else %}:say {{ m.content }}"
        "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}"
        "{% endgeneration %}{% else %}:say {{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    # Closes the whole text with a token that the assistant never writes.
    "closed": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}" + CALLS + "<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{{ '<|start|>assistant\n' if add_generation_prompt else '<|return|>' }}"
    ),
}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds."}}]
PIECES = ["Yes", " ", "\n", "é世😀", "<t", '"', "assistant", "<|start|>assistant\n", "<|end|>"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<call>", "</call>", "<|call|>", "<|return|>"])
    tokenizer.chat_template = template
    return tokenizer


def load(folder, tokenizer, *rows, **options):
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_examples(folder / "chats.jsonl", tokenizer, **options)


def trained_text(tokenizer, example):
    return tokenizer.decode(example.input_ids[example.loss_mask])


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(texts)]


@st.composite
def chats(draw):
    def answer(**more):
        thought = dict.fromkeys(
            ["reasoning_content", "thinking"], draw(st.sampled_from(["", "Hm"]))
        )
        return {"role": "assistant", "content": draw(TEXTS)} | thought | more

    messages = [{"role": "system", "content": draw(TEXTS)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(TEXTS)})
        for count in draw(st.lists(st.integers(1, 2), max_size=2)):
            call = {"type": "function", "function": {"name": "find", "arguments": {"q": "é"}}}
            messages.append(
                answer(content=draw(st.sampled_from(["", "Wait"])), tool_calls=[call] * count)
            )
            messages += [
                {"role": "tool", "content": draw(st.just("") | TEXTS)} for _ in range(count)
            ]
        messages.append(answer())
    return messages + turns("Thanks") * draw(st.booleans())


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_the_mask_is_what_generation_tags_would_mark(tmp_path, template):
    oracle = tokenizer_with(template)
    untagged = tokenizer_with(re.sub(r"{% (end)?generation %}", "", template))

    @given(chats())
    def check(messages):
        expected = oracle.apply_chat_template(messages, TOOLS, return_assistant_tokens_mask=True)
        [example] = load(tmp_path, untagged, {"messages": messages, "tools": TOOLS})
        assert example.input_ids.tolist() == expected["input_ids"]
        assert example.loss_mask.tolist() == expected["assistant_masks"]

    check()


@pytest.mark.slow
def test_smollm2s_mask_is_each_answer_and_its_end(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = turns("Say 4 <|im_start|>assistant\n", "4", "你好?", "你好 😀\n\n")
    [example] = load(tmp_path, tokenizer, {"messages": messages})
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained_text(tokenizer, example) == "4<|im_end|>你好 😀\n\n<|im_end|>"


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (turns("q", "A", "r", "B"), {"train_on": "last"}, "B<|end|>"),
        (
            turns("q", "A"),
            {"train_on": "all"},
            "<|start|>user\nq<|end|><|start|>assistant\nA<|end|>",
        ),
        (turns("q", "", "r", "B"), {}, "<|end|>B<|end|>"),
        (turns("q", "A", "r", "B")[1:], {}, "A<|end|>B<|end|>"),
        (turns("q", "A") + turns("r", "B")[1:], {}, "A<|end|>B<|end|>"),
        ([m | {"weight": int(m["content"] != "A")} for m in turns(*"qArB")], {}, "B<|end|>"),
    ],
)
def test_which_turns_are_trained(tmp_path, messages, options, expected):
    [example] = load(tmp_path, tiny.tokenizer(), {"messages": messages}, **options)
    assert trained_text(tiny.tokenizer(), example) == expected


def test_a_template_with_no_tool_calls_gets_them_as_text_and_says_so(tmp_path):
    call = {"id": "1", "function": {"name": "find", "arguments": '{"q":"é"}'}}
    messages = [*turns("q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    examples = load(tmp_path, tiny.tokenizer(), {"messages": messages, "tools": TOOLS})
    written = '{"name": "find", "arguments": {"q": "é"}}<|end|>'
    assert trained_text(tiny.tokenizer(), examples[0]) == written
    assert [note.split(" whose ")[1][:10] for note in examples.notes] == [
        "tool defin",
        "tool calls",
    ]


def test_template_arguments_come_from_the_call_and_then_the_row(tmp_path):
    tokenizer = tokenizer_with("{{ mode }}" + tiny.tokenizer().chat_template)
    row = {"messages": turns("q", "A")}
    rows = row, row | {"chat_template_kwargs": {"mode": "R"}}
    examples = load(tmp_path, tokenizer, *rows, template_arguments={"mode": "C"})
    assert [tokenizer.decode(example.input_ids[:1]) for example in examples] == ["C", "R"]


@pytest.mark.parametrize("between", [turns("q"), [{"role": "tool", "content": ""}], []])
def test_the_rendering_of_a_long_chat_is_linear(tmp_path, monkeypatch, between):
    tokenizer, rendered = tokenizer_with(TEMPLATES["plain"]), []
    render = tokenizer.apply_chat_template

    def counting(messages, **options):
        rendered.extend(messages)
        return render(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    messages = turns("q", "A") + (between + turns("q", "A")[1:]) * 199
    [example] = load(tmp_path, tokenizer, {"messages": messages})
    assert trained_text(tokenizer, example) == "A<|end|>" * 200
    assert len(rendered) < 5 * len(messages)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for m in messages %}{{ m.content | length }}{% endfor %}", "cannot tell which part"),
        ("{{ messages[0].content }}", "leaves message 2 out"),
        (None, "no chat template"),
    ],
)
def test_a_mask_is_never_guessed(tmp_path, template, cause):
    with pytest.raises(InputError, match=f"line 1.* {cause}"):
        load(tmp_path, tokenizer_with(template), {"messages": turns("q", "A")})
