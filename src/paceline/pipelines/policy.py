"""The model that an online recipe trains, and its weights as an engine takes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress
from paceline.pipelines.quantized_training import choose_what_trains, quantize_once
from paceline.pipelines.recipe import OnlineRecipe
from paceline.pipelines.run_folder import RunFolder
from paceline.pipelines.tasks import Task, Tasks
from paceline.pipelines.trainee import Trainee
from paceline.quant import QuantPolicyWorker, freeze_floats
from paceline.seqpack import Example, InputError
from paceline.specdecode import compute_dtype


@dataclass(frozen=True)
class Policy:
    trainee: Trainee
    worker: QuantPolicyWorker
    quantized: bool

    @classmethod
    def start(
        cls,
        trainee: Trainee,
        recipe: OnlineRecipe,
        tasks: Tasks,
        folder: RunFolder,
        progress: Progress,
    ) -> "Policy":
        """Before any checkpoint is loaded: the reference is the model as it is now."""
        model, source = trainee.model, trainee.source

        def text(task: Task) -> Example:
            answer = source.tokenizer.encode(task.prompt.answer, add_special_tokens=False)
            ids = torch.tensor([*task.tokens, *answer][: recipe.capacity])
            return Example(ids, ids >= 0)

        if recipe.quant:
            order = np.random.default_rng(recipe.seed).permutation(len(tasks.train))
            texts = (text(tasks.train[i]) for i in order)
            quantize_once(model.eval(), recipe, texts, source.stored_dtype, folder, progress)
            choose_what_trains(model.train(), recipe)
            if source.stored_dtype != torch.float32:  # The engine would not see them move.
                freeze_floats(model)
        elif not all(isinstance(x.get_base_layer(), nn.Linear) for x in _adapted(model).values()):
            raise InputError("Here LoRA adapts only linear layers. Name them in lora.targets.")
        worker = QuantPolicyWorker(model, None, reference=recipe.needs_reference and "trained")
        return cls(trainee, worker, recipe.quant is not None)

    @property
    def model(self) -> Any:
        return self.trainee.model

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.worker.compressed_weights() if self.quantized else self._floats()

    @torch.no_grad()
    def _floats(self) -> Iterator[tuple[str, Tensor]]:
        """With any adapter merged in."""
        adapted, dtype = _adapted(self.model), compute_dtype(self.model.device)
        for name, tensor in self.worker.folded_weights():
            layer = name.removesuffix(".base_layer.weight")
            if layer in adapted:
                tensor = tensor + adapted[layer].get_delta_weight("default")
            if ".lora_" not in name:
                cast = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype)
                yield name.replace(".base_layer.", "."), cast

    def outline(self, scratch: Path) -> Optimized:
        """A checkpoint of the policy's format to start an engine on, which is then refitted."""
        source = self.trainee.source
        if not self.quantized:
            return Optimized(scratch, source.name, elsewhere=str(source.download()))
        source.save_quantized(self.model, scratch / "target")
        return Optimized(scratch, source.name)


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if hasattr(m, "get_delta_weight")}
