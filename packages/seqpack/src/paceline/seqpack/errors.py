"""The error that every Paceline library raises for a user's mistake."""


class InputError(ValueError):
    """A file, model or setting cannot be used. The message names it, and the remedy."""
