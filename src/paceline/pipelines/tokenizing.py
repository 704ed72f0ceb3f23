"""The tokenizing stage, which `pack` previews and `train` runs."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from paceline.pipelines.progress import Progress
from paceline.seqpack import Data, Examples, Overlong, load_examples


def fitted_examples(
    data: Data,
    tokenizer: PreTrainedTokenizerBase,
    capacity: int,
    context: int | None,
    overlong: Overlong,
    progress: Progress,
    **reading: Any,
) -> Examples:
    """Examples that fit both a row and the model's context. `reading` goes to `load_examples`."""
    progress("Tokenizing")
    examples = load_examples(
        data,
        tokenizer,
        on_rows=lambda rows: progress("Tokenizing", None, f"{rows:,} rows"),
        **reading,
    )
    return examples.fit(min(capacity, context or capacity), overlong)
