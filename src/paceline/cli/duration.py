"""Lengths of time, as typed and as shown."""

import re

import typer

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(h|m|s)(?:ours?|rs?|inutes?|ins?|econds?|ecs?)?\s*"


def parse_duration(text: str) -> float:
    """Seconds. A bare number is refused, since 10 could be minutes or seconds.

    >>> parse_duration("1h30m"), parse_duration("1.5 min")
    (5400.0, 90.0)
    """
    typed = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", typed):
        raise typer.BadParameter(f"{text!r} is not a time with a unit, such as 90s, 10m or 1h30m.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, typed))


def show_duration(seconds: float) -> str:
    """
    >>> show_duration(61.4)
    '1:01'
    """
    return "{}:{:02}".format(*divmod(round(seconds), 60))
