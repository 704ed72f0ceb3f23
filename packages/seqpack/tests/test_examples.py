"""The cache, and samples that are too long."""

import json
import os

import pytest

import tiny
from paceline.seqpack import InputError, load_examples


@pytest.fixture
def path(tmp_path):
    rows = [{"text": "abcdefghi" * 10}, {"prompt": "q" * 30, "completion": "a" * 30}, {"text": "z"}]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    return tmp_path / "a.json"


@pytest.mark.parametrize(
    ("policy", "lengths", "fates"),
    [
        ("split", [40, 40, 11, 2], {"split into pieces": 1, "left out": 1}),
        ("drop", [2], {"left out": 2}),
        ("truncate", [40, 40, 2], {"cut short": 2}),
    ],
)
def test_a_long_sample_is_never_cut_or_dropped_without_a_count(path, policy, lengths, fates):
    whole = load_examples(path, tiny.tokenizer())
    fitted = whole.fit(40, policy)
    assert list(map(len, fitted)) == lengths
    assert fitted.scored_lengths.tolist() == [example.loss_mask[1:].sum() for example in fitted]
    notes = {f"Samples over 40 tokens, {k} (overlong={policy})": n for k, n in fates.items()}
    assert fitted.notes == notes
    if policy == "split":
        assert [t for i in range(3) for t in fitted[i].input_ids] == whole[0].input_ids.tolist()


def test_a_chat_is_not_split_even_if_all_of_it_is_trained(path):
    examples = load_examples(path, tiny.tokenizer(), train_on="all")
    assert examples.fit(40).lengths.tolist() == [40, 40, 11, 2]


def test_long_samples_can_be_an_error(path):
    examples = load_examples(path, tiny.tokenizer())
    assert len(examples.fit(91, "error")) == 3
    with pytest.raises(InputError, match="2 samples are over 40 tokens, and the longest has 91"):
        examples.fit(40, "error")


def test_the_cache_is_used_only_for_the_same_content_tokenizer_and_options(path, tmp_path):
    def tokenizes(tokenizer=None, **options):
        counts = []
        tokenizer = tokenizer or tiny.tokenizer()
        load_examples(path, tokenizer, cache=tmp_path, on_rows=counts.append, **options)
        return bool(counts)

    assert [tokenizes(), tokenizes()] == [True, False]
    [entry] = (tmp_path / "tokens").iterdir()
    assert entry.stat().st_mode & 0o077 == 0
    (entry / "tokens").write_bytes(b"cut short")
    assert [tokenizes(), tokenizes()] == [True, False]

    before = path.stat()
    path.write_text(path.read_text().replace("z", "y"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenizes()
    retemplated, extended, used = (tiny.tokenizer() for _ in range(3))
    retemplated.chat_template += " "
    extended.add_tokens(["abc"])
    used("abc", truncation=True, max_length=2)
    assert [tokenizes(t) for t in (retemplated, extended, used)] == [True, True, False]
    assert tokenizes(train_on="all")
    assert tokenizes(template_arguments={"enable_thinking": False})
    assert tokenizes(columns={"system": "prompt", "prompt": "completion", "text": "text"})
