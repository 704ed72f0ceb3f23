"""Arguments that several commands take."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

DATA = "A JSON, JSON Lines, Parquet, CSV or text file, a folder, a glob or a Hub dataset."
MODEL = "A Hugging Face name, or a folder."
FOLDER = "A folder that `optimize`, `quantize` or `draft` wrote."
Folder = Annotated[Path, Argument(metavar="DIR", help=FOLDER)]
AnyFolder = Annotated[Path | None, Argument(metavar="[DIR]", help=FOLDER)]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
NoDraft = Annotated[bool, Option("--no-draft", help="Decode one token at a time.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Limit = Annotated[int | None, Option(min=1, help="Use only this many prompts, from the top.")]
BatchSize = Annotated[int, Option(min=1, help="Prompts decoded at once.")]
EngineName = Annotated[
    Literal["auto", "embedded", "vllm"],
    Option(help="auto is vLLM where it is installed beside a GPU."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column", metavar="FIELD=NAME", help="Read a field from a column, as in prompt=query."
    ),
]
TemplateArguments = Annotated[
    list[str] | None,
    Option("--template-argument", metavar="KEY=VALUE", help="As in enable_thinking=false."),
]


def pairs(items: Sequence[str] | None) -> dict[str, str]:
    """
    >>> pairs(["prompt=Our query"])
    {'prompt': 'Our query'}
    """
    if bad := [item for item in items or () if "=" not in item]:
        raise BadParameter(f"{bad[0]!r} is not KEY=VALUE.")
    return {key.strip(): value for key, _, value in (item.partition("=") for item in items or ())}


def typed_pairs(items: Sequence[str] | None) -> dict[str, Any]:
    return {key: typed(value) for key, value in pairs(items).items()}


def typed(text: str) -> Any:
    """
    >>> typed("False"), typed("3"), typed("high")
    (False, 3, 'high')
    """
    with suppress(ValueError):
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    return text
