"""Engines whose guesses are often right."""

from functools import cache

import torch

import tiny
from paceline.specdecode import EmbeddedEngine


@cache
def speculating(method="eagle3", compiled=False):
    """A target over so few tokens that a random draft does well."""
    model, draft = tiny.model("mistral", vocab_size=4, eos_token_id=None), "ngram"
    if method != draft:
        draft = tiny.draft(model, torch.tensor([0, 2, 3]), method, layers=2)
    return model, draft, EmbeddedEngine(model, draft, compiled=compiled)


def narrow(prompts):
    return [[token % 4 for token in prompt] for prompt in prompts]


def tokens_of(completions):
    return [completion.token_ids for completion in completions]
