"""A diffusion model's canvas, redrawn in the terminal as it denoises."""

from rich.console import Console
from rich.live import Live
from rich.text import Text

from paceline.cli.display import printable


class CanvasDisplay:
    """On stderr, and only in a terminal. What is still a guess has a colour."""

    def __init__(self) -> None:
        self.console = Console(stderr=True)
        self.live = Live(console=self.console, transient=True, auto_refresh=False)

    def __call__(self, finished: str, guess: str) -> None:
        if not self.console.is_terminal:
            return
        text = Text.assemble(printable(finished), (printable(guess), "yellow"))
        lines = text.wrap(self.console, self.console.width)[-max(self.console.height - 2, 1) :]
        self.live.start()
        self.live.update(Text("\n").join(lines), refresh=True)

    def close(self) -> None:
        """Wipe it, so that the answer can take its place. The next call draws it again."""
        self.live.stop()
