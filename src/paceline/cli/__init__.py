"""The `paceline` command."""

from paceline.cli.commands import main

__all__ = ["main"]
