"""The model under training: setting it up, and writing it out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from paceline.diffusion import check_trainable, lora_targets
from paceline.pipelines.recipe import DiffusionRecipe, DistillRecipe, Lora, TuningRecipe
from paceline.pipelines.run_folder import fingerprint
from paceline.pipelines.source import Source
from paceline.quant import optimizer_for
from paceline.seqpack import InputError, check_packed_logits
from paceline.specdecode import compute_dtype


@dataclass(frozen=True)
class Trainee:
    source: Source
    model: PreTrainedModel
    adapters: Any  # peft's wrapper, whose layers stand inside `model`, or None
    fingerprint: str  # of the weights that it started from

    @classmethod
    def load(cls, source: Source, recipe: TuningRecipe, device: torch.device) -> "Trainee":
        """Trained weights are float32. Frozen ones have the dtype that the device computes in."""
        source.download()
        model: Any = source.load(torch.float32 if recipe.trains_all else compute_dtype(device))
        started_from = fingerprint(model.parameters())
        model.to(device).eval()
        diffuses = isinstance(recipe, DiffusionRecipe)
        check_trainable(model) if diffuses else check_packed_logits(model)
        torch.manual_seed(recipe.seed)
        adapters = (
            _with_lora(model, recipe.lora, diffuses) if recipe.lora and not recipe.quant else None
        )
        if recipe.trains_all and not recipe.quant:
            model.requires_grad_(True)
        if recipe.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise InputError(f"{source.name} does not support activation_checkpointing.")
            model.activation_checkpointing_enable({"use_reentrant": False})
        return cls(source, model.train(), adapters, started_from)

    def optimizer(self, recipe: TuningRecipe) -> torch.optim.Optimizer:
        if isinstance(recipe, DistillRecipe) and not recipe.full_weights:
            return optimizer_for(self.model, recipe.learning_rate)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        rate = recipe.learning_rate or recipe.default_rate
        return torch.optim.AdamW([group for group in groups if group["params"]], rate, fused=True)

    def export(self, folder: Path, quantized: bool, name: str = "model") -> None:
        """Write `name/`, with any adapter merged in, and `adapter/`. This ends the training."""
        model: Any = self.model
        if quantized:
            self.source.save_quantized(model, folder / name)
            return
        if self.adapters:
            self.adapters.save_pretrained(folder / "adapter", save_embedding_layers=False)
            model = self.adapters.merge_and_unload()
        self.source.save(model.to(compute_dtype(model.device)), folder / name)


def _with_lora(model: PreTrainedModel, lora: Lora, diffuses: bool) -> Any:
    from peft import LoraConfig, get_peft_model

    names = {name for name, _ in model.named_modules()}
    for target in lora.targets or ():  # peft would pass over a misspelt one.
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise InputError(f"lora.targets has {target}, but the model has no layer of that name.")
    config = LoraConfig(
        task_type=None if diffuses else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=lora_targets(model, lora.targets)
        if diffuses
        else lora.targets or "all-linear",
    )
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    try:
        adapters = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"LoRA cannot be applied: {' '.join(str(error).split())[:300]}") from error
    if ends != (model.get_input_embeddings(), model.get_output_embeddings()):
        raise InputError(
            "LoRA cannot train the embedding or the head. Take it out of lora.targets."
        )
    return adapters
