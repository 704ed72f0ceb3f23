"""The list of commands. Each imports its pipeline when it runs, so `--help` needs no torch."""

import typer

from paceline.cli.optimizing import draft, optimize, quantize
from paceline.cli.serving import bench, doctor, generate, serve
from paceline.cli.training import pack, train

app = typer.Typer(
    help="Make a fine-tuned language model fast to serve.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (optimize, quantize, draft, generate, bench, doctor, pack, train):
    app.command()(command)
app.command(context_settings={"ignore_unknown_options": True})(serve)


def main() -> None:
    app(prog_name="paceline")
