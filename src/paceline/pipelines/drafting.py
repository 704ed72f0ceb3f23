"""The draft's stages within a budget: prompts, answers, training and the export."""

import gc
import time
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from paceline.draft import load_draft, save_draft
from paceline.pipelines.answering import Answering, answer
from paceline.pipelines.budget import Allotment
from paceline.pipelines.design import Design
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress
from paceline.pipelines.prompts import Prompts, write_prompts
from paceline.pipelines.runner import Runner
from paceline.pipelines.student import Student
from paceline.report import Evaluation, Training
from paceline.specdecode import Decoding, Engine
from paceline.train import Schedule

_WRITING_SHARE, _ANSWERING_SHARE = 0.12, 0.6  # each of the time that is then left for learning
_MEASURED_WRITING_SECONDS = 15
_MOST_EPOCHS = 8  # More would only memorize.
_EVALUATING_SHARE, _EVALUATIONS = 0.02, (4, 12)
_STAGE = "Training the draft"


def write_draft(
    result: Optimized,
    design: Design,
    prompts: Prompts | None,
    time: Allotment,
    runner: Runner,
    progress: Progress,
) -> tuple[Prompts, Training]:
    """Write `result.draft`, for `result.target` as it is stored."""
    source, device = result.source, runner.device
    target = source.load_served()
    if design.start:
        load_draft(design.start, target)  # Its faults show before any time goes on answers.
    with _started(result, target, time, runner, progress) as engine:
        if prompts is None:
            seconds = time.for_learning * _WRITING_SHARE
            prompts = write_prompts(engine, source, seconds, time.costs, progress)
        job = Answering(
            design.taps,
            design.settings.states_gb,
            seconds=time.for_learning * _ANSWERING_SHARE,
            seconds_per_token=time.costs.batched_token,
        )
        answers = answer(engine, prompts.train, job, progress)
    del engine
    gc.collect()

    progress(_STAGE, 0)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        student = Student(target, design, answers, prompts.train, device)
        training = train_draft(student, time.for_learning + time.costs.first_step, progress)
    save_draft(student.draft, result.draft, result.target, target)
    return prompts, training


def prompts_to_measure(
    result: Optimized, time: Allotment, runner: Runner, progress: Progress
) -> Prompts:
    """For a run that has no data and trains no draft."""
    with _started(result, result.source.load_served(), time, runner, progress) as engine:
        seconds = min(time.for_learning, _MEASURED_WRITING_SECONDS)
        written = write_prompts(engine, result.source, seconds, time.costs, progress)
    return replace(written, train=[], held_out=written.held_out + written.train)


def _started(
    result: Optimized, target: PreTrainedModel, time: Allotment, runner: Runner, progress: Progress
) -> AbstractContextManager[Engine]:
    if runner.vllm:
        progress("Starting vLLM")
        return runner.open(result, stream_interval=32)  # Reading each token would slow this side.
    progress("Compiling the engine" if time.compiled else "Starting the engine, uncompiled")
    engine = result.source.engine(target, None, runner.device, time.compiled)
    engine.generate([[0]], Decoding(2))  # Builds the kernels, before the rest is shared out.
    return engine


def train_draft(student: Student, seconds: float, progress: Progress) -> Training:
    """Leave the student with the weights that did best on the held-out answers."""
    started, tokens = time.monotonic(), 0
    notice = student.shortage("Raise the budget")
    losses: list[float] = []
    curve: list[Evaluation] = []
    best: list[torch.Tensor] = []

    def evaluate() -> None:
        curve.append(Evaluation(len(losses), student.acceptance_length()))
        if curve[-1] is _best(curve):
            best[:] = [weight.detach().to("cpu", copy=True) for weight in student.trained]

    evaluate()
    cost = time.monotonic() - started
    fewest, most = _EVALUATIONS
    evaluations = min(max(int(seconds * _EVALUATING_SHARE / cost), fewest), most)
    left = max(seconds - cost - min(cost, 10), 1.0)  # The first evaluation may have compiled.
    for step in student.steps(Schedule(_MOST_EPOCHS * student.rows_per_pass, left)):
        losses.append(step.loss)
        tokens += step.tokens
        if len(curve) < evaluations and step.progress >= len(curve) / evaluations:
            evaluate()
        note = f"step {step.step:,}, loss {step.loss:.2f}, {_shown(curve[-1])}"
        progress(_STAGE, step.progress, note)
    evaluate()
    for weight, value in zip(student.trained, best, strict=True):
        weight.data.copy_(value)
    kept = _best(curve)
    progress(_STAGE, 1, f"kept step {kept.step:,}, {_shown(kept)}")
    return Training(
        method=student.design.method,
        answers=len(student.answers.train),
        answer_tokens=student.answers.tokens,
        stored_bytes=student.answers.stored_bytes,
        trained_tokens=tokens,
        draft_vocab_size=student.draft.config.draft_vocab_size,
        losses=losses,
        guesses=student.guesses,
        held_out=curve,
        kept_step=kept.step,
        too_little_data=notice,
    )


def _shown(point: Evaluation) -> str:
    return f"held-out acceptance {point.acceptance_length:.2f}"


def _best(curve: list[Evaluation]) -> Evaluation:
    return max(curve, key=lambda point: (point.acceptance_length, point.step))
