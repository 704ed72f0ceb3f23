"""What kind of draft a run trains, settled before any weight is read."""

from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig

from paceline import draft as drafts
from paceline.pipelines.finding import draft_folder
from paceline.pipelines.recipe import DraftSettings
from paceline.seqpack import InputError
from paceline.specdecode import takes_draft


@dataclass(frozen=True)
class Design:
    """Settings, checked against the target and against the draft to start from."""

    settings: DraftSettings
    method: drafts.Method
    taps: tuple[int, ...]
    start: Path | None

    @classmethod
    def of(cls, settings: DraftSettings, target: PreTrainedConfig) -> "Design":
        if not takes_draft(target):
            raise InputError(
                f"vLLM gives a {target.model_type} model no trained draft. "
                "Use `paceline optimize` with --method ngram."
            )
        if settings.start is None:
            method = settings.method or "eagle3"
            taps = drafts.default_taps(target.get_text_config().num_hidden_layers, method)
            return cls(settings, method, taps, None)
        folder = draft_folder(settings.start)
        config = drafts.read_draft_config(folder, target)
        own = {
            "method": config.method,
            "layers": config.layer.num_hidden_layers,
            "draft_vocab_size": config.draft_vocab_size,
            "guesses": getattr(config, "guesses", settings.guesses),
        }
        for key, value in own.items():
            if getattr(settings, key) not in (None, value):
                raise InputError(f"The {key} of {settings.start} is {value}. Leave {key} unset.")
        return cls(settings, config.method, config.taps, folder)
