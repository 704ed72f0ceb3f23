"""`paceline bench`."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import median
from unicodedata import normalize

from paceline.pipelines.measuring import measure
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.runner import EngineName, Runner
from paceline.pipelines.source import Source
from paceline.pipelines.timing import Timing, race
from paceline.pipelines.tuning import Trial
from paceline.report import Benchmark, Load
from paceline.seqpack import InputError, Prompt, stream_prompts
from paceline.specdecode import Acceptance, Decoding, Engine, VllmServer, check_prompts

_FEWEST_PROMPTS, _MOST_ROWS = 10, 100_000
Groups = dict[str, list[list[int]]]  # token ids, by category


def bench(
    folder: str | Path | None,
    data: str | Path | Sequence[str | Path],
    *,
    url: str | None = None,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    draft: bool = True,
    temperature: float = 0.0,
    max_new_tokens: int = 128,
    batch_sizes: Sequence[int] = (1,),
    runs: int = 3,
    engine: EngineName = "auto",
    progress: Progress = silent,
) -> Benchmark:
    """Measure the result in `folder` beside its original, or else the server at `url`.

    `limit` prompts are taken from each category: by default 10, or the largest batch's.
    """
    if (folder is None) == (url is None) or (url and not draft):
        raise InputError("Give either DIR or --url. A server's draft cannot be turned off.")
    if min(runs, len(batch_sizes), 1 if limit is None else limit) < 1:
        raise InputError("It takes at least one run, one batch size and one prompt.")
    decodings = [Decoding(max_new_tokens, temperature, batch_size=n, seed=0) for n in batch_sizes]
    files = [data] if isinstance(data, str | Path) else data
    asked = _by_category(files, columns, limit or max(_FEWEST_PROMPTS, *batch_sizes))
    if (count := sum(map(len, asked.values()))) < max(batch_sizes):
        raise InputError(f"{count} prompts do not fill a batch of {max(batch_sizes)}. Give more.")

    def encoded(encode: Callable[[Prompt], list[int]]) -> Groups:
        return {name: list(map(encode, prompts)) for name, prompts in asked.items()}

    if url is not None:
        with VllmServer(url) as server:
            return Benchmark(_loads(server, encoded(server.encode), decodings, runs, progress))

    result, runner = Optimized.open(folder or ""), Runner.of(engine)
    result, groups = result if draft else result.guessing(0), encoded(result.source.encode)
    source, guesses = Source.open(result.model).for_engine(), result.deployment.most_guesses
    prompts = _mixed(groups)
    result.source.check_prompts(prompts)
    result.check()
    trial = Trial(
        prompts[: limit or max(_FEWEST_PROMPTS, batch_sizes[0])],
        decodings[0],
        [guesses],
        runner,
    )
    measured = measure(source, result, trial, progress)
    progress("Starting the engine")
    with runner.open(result) as opened:
        decodings = [replace(decoding, speculative_tokens=guesses) for decoding in decodings]
        return Benchmark(_loads(opened, groups, decodings, runs, progress), measured)


def _by_category(
    files: Sequence[str | Path], columns: Mapping[str, str] | None, limit: int
) -> dict[str, list[Prompt]]:
    """A row with no category of its own has its file's name."""
    groups = defaultdict[str, list[Prompt]](list)
    for file in files:
        for prompt in islice(stream_prompts(file, columns), _MOST_ROWS):
            group = groups[normalize("NFKC", prompt.category).casefold() or str(file)]
            group += [prompt] * (len(group) < limit)
            if len(group) == limit and not prompt.category:
                break
    return groups


def _mixed(groups: Groups) -> list[list[int]]:
    return list(filter(None, chain.from_iterable(zip_longest(*groups.values()))))


def _loads(
    engine: Engine, groups: Groups, decodings: Sequence[Decoding], runs: int, progress: Progress
) -> list[Load]:
    """All the prompts at each batch size, and then each category at the first."""
    mixed = _mixed(groups)
    check_prompts(mixed, engine.context_length, engine.vocab_size)
    cases: list[tuple[str | None, Decoding, list[list[int]]]]
    cases = [(None, decoding, mixed) for decoding in decodings]
    for name, prompts in groups.items() if len(groups) > 1 else ():
        size = min(decodings[0].batch_size, len(prompts))
        cases.append((name, replace(decodings[0], batch_size=size), prompts))
    timings = [[Timing(decoding) for _ in range(runs)] for _, decoding, _ in cases]
    for run in range(runs):  # A case's runs are apart in time, so that their spread shows drift.
        for number, (_, decoding, prompts) in enumerate(cases):
            progress("Timing", (run + number / len(cases)) / runs)
            whole = prompts[: len(prompts) - len(prompts) % decoding.batch_size]
            race([(engine, timings[number][run])], whole, math.inf, "", silent)
    return [_load(name, own) for (name, *_), own in zip(cases, timings, strict=True)]


def _load(category: str | None, runs: list[Timing]) -> Load:
    speeds = [run.tokens_per_second() for run in runs]
    acceptance = sum((run.acceptance for run in runs), Acceptance())
    return Load(
        category=category,
        batch_size=runs[0].decoding.batch_size,
        prompts=len(runs[0].completions),
        tokens_per_second=median(speeds),
        spread=(max(speeds) - min(speeds)) / median(speeds),
        by_run=speeds,
        first_token_ms=1000 * median(wait for run in runs for wait in run.waits),
        inter_token_ms=1000 * median([gap for run in runs for gap in run.gaps] or [0]),
        acceptance_length=acceptance.length,
        acceptance_by_position=acceptance.rates,
    )
