"""Training a draft on its target's answers."""

import random
import time
from collections.abc import Iterator, Sequence

import torch
from transformers import PreTrainedModel

from paceline.draft import Eagle3, Eagle3Objective, frequent_tokens, prime_copying
from paceline.pipelines.progress import Progress
from paceline.report import Training
from paceline.seqpack import Example, PackedBatch, collate, plan
from paceline.specdecode import compute_dtype
from paceline.train import Schedule, train

_VOCABULARY = {"cpu": 4096, "cuda": 32_768}
_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_MOST_EPOCHS = 8  # More would only memorize.


def train_draft(
    target: PreTrainedModel,
    answers: Sequence[Example],
    prompts: Sequence[list[int]],
    seconds: float,
    device: torch.device,
    progress: Progress,
) -> tuple[Eagle3, Training]:
    """`prompts`, answered or not, help to choose the vocabulary, since answers quote them."""
    progress("Training the draft", 0)
    started, config, dtype = time.monotonic(), target.config, compute_dtype(device)
    texts = [answer.input_ids for answer in answers] + [torch.tensor(p) for p in prompts]
    vocabulary = frequent_tokens(texts, _VOCABULARY[device.type], config.vocab_size)
    embedding = target.get_input_embeddings().get_parameter("weight").to(device)
    head = target.get_output_embeddings().weight
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        draft = Eagle3.for_target(config, head, vocabulary).to(device)
        prime_copying(draft, embedding, answers)
    objective = Eagle3Objective(embedding, head[vocabulary].to(device, dtype))

    trained = [p for p in draft.parameters() if p.requires_grad]
    rate = min(0.6 / config.hidden_size, 2e-3)
    optimizer = torch.optim.AdamW(trained, rate, (0.9, 0.95), weight_decay=0.0, fused=True)
    lengths = [len(answer) for answer in answers]
    capacity = max(_STEP_TOKENS[device.type], *lengths)
    steps = _MOST_EPOCHS * plan(lengths, capacity).num_bins
    schedule = Schedule(steps, max(seconds - (time.monotonic() - started), 1.0))

    losses, tokens = [], 0
    for step in train(draft, objective, _epochs(answers, capacity, device), [optimizer], schedule):
        losses.append(step.loss)
        tokens += step.tokens
        progress("Training the draft", step.progress, f"step {step.step:,}, loss {step.loss:.2f}")
    answer_tokens = sum(int(answer.loss_mask.sum()) for answer in answers)
    return draft, Training(len(answers), answer_tokens, tokens, len(vocabulary), losses)


def _epochs(
    answers: Sequence[Example], capacity: int, device: torch.device
) -> Iterator[list[PackedBatch]]:
    order = random.Random(0)
    while True:
        shuffled = order.sample(answers, len(answers))
        bins = plan([len(answer) for answer in shuffled], capacity).bins()
        for members in order.sample(bins, len(bins)):
            yield [collate([shuffled[item] for item in members], device)]
