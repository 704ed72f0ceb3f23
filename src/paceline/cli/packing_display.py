"""What `paceline pack` prints."""

from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from paceline.cli.display import printable

if TYPE_CHECKING:
    from paceline.pipelines import Packing

_BAR = 40


def print_packing(packing: "Packing") -> None:
    console = Console(highlight=False, soft_wrap=True)
    coloured = bool(console.color_system) and not console.no_color
    for number, stretches in enumerate(packing.samples, 1):
        legend = "green" if coloured else "in ⟦ ⟧"
        console.print(Text(f"Sample {number} (trained tokens are {legend})", "bold"))
        console.print(Text.assemble(*(_stretch(part, coloured) for part in stretches)), end="\n\n")

    share = packing.supervised_tokens / max(packing.tokens, 1)
    files = f" from {len(packing.files):,} files" if len(packing.files) > 1 else ""
    print(f"Examples:    {packing.examples:,}{files}")
    print(f"Tokens:      {packing.tokens:,}")
    print(f"Trained on:  {packing.supervised_tokens:,} ({share:.0%})")
    print(f"Packed rows: {packing.bins:,} of {packing.capacity:,} tokens")
    print(f"Efficiency:  {packing.efficiency:.2%}\n")
    tallest = max((bar["examples"] for bar in packing.histogram), default=1)
    print(f"{'Length':>17} {'Examples':>10}")
    for bar in packing.histogram:
        span, blocks = f"{bar['least']:,}-{bar['most']:,}", -(-bar["examples"] * _BAR // tallest)
        print(f"{span:>17} {bar['examples']:>10,} {'█' * blocks}")
    if packing.notes:
        print("", *(f"{note}: {count:,}" for note, count in packing.notes.items()), sep="\n")


def _stretch(part: dict[str, Any], coloured: bool) -> Text:
    text = printable(part["text"])
    if not part["trained"]:
        return Text(text, "dim")
    return Text(text, "green") if coloured else Text(f"⟦{text}⟧")
