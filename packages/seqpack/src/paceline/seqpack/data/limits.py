"""The limit on a row's size."""

from paceline.seqpack.errors import InputError

MOST_CHARACTERS = 2**23  # About two million tokens.


def too_large(origin: str) -> InputError:
    return InputError(
        f"{origin} is over the limit of {MOST_CHARACTERS:,} characters a row. "
        "Split it, and check that no quote or bracket is left open."
    )
