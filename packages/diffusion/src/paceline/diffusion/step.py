"""Megatron Bridge's forward step: one canvas an example, on Bridge's batches and Bridge's model."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from paceline.diffusion.corruption import check_phase, corrupt_at, corrupt_canvas, noise_seed
from paceline.diffusion.images import Images
from paceline.diffusion.settings import Settings
from paceline.diffusion.step_loss import diffusion_loss_function

_REQUIRED = ("input_ids", "attention_mask", "canvas_ids", "canvas_mask")
_FOR_THE_MODEL = ("position_ids", "pixel_values", "image_position_ids", "mm_token_type_ids")
_OVERRIDES = ("diffusion_t", "noisy_canvas_ids", "self_conditioning_mask")
_NEEDS = {"noisy_canvas_ids": "diffusion_t", "pixel_values": "image_position_ids"}
# Each phase's step and next index. Bridge's signatures leave no object to hold them.
_counters: dict[str, tuple[int, int]] = {}


def get_batch_from_iterator(
    data_iterator: Iterable[Any], *, is_first_pp_stage: bool = True, is_last_pp_stage: bool = True
) -> dict[str, Any]:
    """The known keys of the next batch, on the current CUDA device if there is one."""
    batch = _next_batch(data_iterator, is_first_pp_stage and is_last_pp_stage)
    return _moved(batch, torch.device("cuda")) if torch.cuda.is_available() else batch


def next_microbatch_index(mode: str, step: int) -> int:
    """Count a phase's calls within a step. Evaluating never shifts the count of training."""
    check_phase(mode)
    last_step, index = _counters.get(mode, (step, 0))
    index = index if last_step == step else 0
    _counters[mode] = step, index + 1
    return index


def forward_step(
    state: Any, data_iterator: Iterable[Any], model: Any
) -> tuple[tuple[Tensor, ...], partial[Any]]:
    """Corrupt the next batch's canvas and run `model`. Returns the output and its loss function.

    `state` is Bridge's `GlobalState`. The settings are the `diffusion_*` fields of `model.config`.
    """
    config = _wrapped(model, "config")
    if getattr(config, "context_parallel_size", 1) > 1:
        raise NotImplementedError("DiffusionGemma needs context_parallel_size=1.")
    timer = state.timers("batch-generator", log_level=2)
    timer.start()
    try:
        batch = _next_batch(data_iterator, getattr(config, "pipeline_model_parallel_size", 1) == 1)
    finally:
        timer.stop()
    _check_fit(batch, config)
    batch, settings = _moved(batch, next(model.parameters()).device), _settings(config)
    x0, mask = batch["canvas_ids"], batch["canvas_mask"]
    vocab_size = getattr(config, "vocab_size", None) or config.text_config.vocab_size
    xt, t, chosen = _noise(batch, settings, vocab_size, _generator(state, model, x0.device))

    inputs = {key: batch[key] for key in ("input_ids", *_FOR_THE_MODEL) if key in batch}
    inputs |= {"decoder_input_ids": xt, "encoder_attention_mask": batch["attention_mask"]}
    if "pixel_values" in inputs:
        inputs["pixel_values"] = inputs["pixel_values"].to(config.params_dtype)
    with state.straggler_timer:
        if chosen is not None:  # Even if none is chosen: expert-parallel ranks exchange tokens.
            with torch.no_grad():
                first = model(**inputs).logits
            inputs |= {"self_conditioning_logits": first, "self_conditioning_mask": chosen}
        if settings.encoder_loss_weight:
            inputs |= {"encoder_target_ids": x0, "encoder_target_mask": mask}
        output = model(**inputs)

    checks = state.cfg.rerun_state_machine
    return (output.logits, x0, xt, t, mask, output.encoder_loss), partial(
        diffusion_loss_function,
        variant=settings.variant,
        vocab_size=vocab_size,
        diffusion_weight_clip=settings.weight_clip,
        check_for_nan_in_loss=checks.check_for_nan_in_loss,
        check_for_spiky_loss=checks.check_for_spiky_loss,
        decoder_loss_weight=settings.decoder_loss_weight,
        encoder_loss_weight=settings.encoder_loss_weight,
    )


def _next_batch(batches: Any, one_stage: bool) -> dict[str, Any]:
    if not one_stage:
        raise NotImplementedError("DiffusionGemma needs pipeline_model_parallel_size=1.")
    given = next(batches)
    keys = (*_REQUIRED, *_FOR_THE_MODEL, *_OVERRIDES)
    batch = {key: given[key] for key in keys if given.get(key) is not None}
    needed = [*_REQUIRED, *(other for key, other in _NEEDS.items() if key in batch)]
    if missing := [key for key in needed if key not in batch]:
        raise KeyError(f"The batch is missing {', '.join(missing)}.")
    return batch


def _moved(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        key: x.to(device, non_blocking=device.type != "cpu") if isinstance(x, Tensor) else x
        for key, x in batch.items()
    }


def _check_fit(batch: Mapping[str, Tensor], config: Any) -> None:
    if "pixel_values" in batch:
        images = Images(batch["pixel_values"], batch["image_position_ids"])
        images.check(batch["input_ids"], config, "The batch")
    if getattr(config, "sequence_parallel", False):
        for key in ("input_ids", "canvas_ids"):
            if batch[key].shape[1] % (peers := config.tensor_model_parallel_size):
                raise ValueError(f"For sequence parallelism, pad {key} to a multiple of {peers}.")


def _settings(config: Any) -> Settings:
    """A field that the config lacks has Bridge's default."""
    fields = {"variant": "loss_variant", "self_conditioning": "self_conditioning_prob"}
    defaults = vars(Settings(self_conditioning=0, encoder_loss_weight=0))
    return Settings(
        **{
            name: getattr(config, f"diffusion_{fields.get(name, name)}", default)
            for name, default in defaults.items()
        }
    )


def _noise(
    batch: Mapping[str, Tensor], settings: Settings, vocab_size: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor | None]:
    """xt, t, and which examples are self-conditioned: each as the batch gives it, or drawn."""
    x0, mask = batch["canvas_ids"], batch["canvas_mask"]
    t, xt, chosen = map(batch.get, _OVERRIDES)
    if t is None:
        span = {"noise_min": settings.noise_min, "noise_max": settings.noise_max}
        xt, t = corrupt_canvas(x0, mask, vocab_size=vocab_size, generator=generator, **span)
    elif xt is None:
        xt = corrupt_at(t, x0, mask, vocab_size, generator)
    if chosen is None and (share := settings.self_conditioning):
        chosen = torch.rand(len(x0), device=x0.device, generator=generator) < share
    return xt, t.float(), chosen


def _generator(state: Any, model: Any, device: torch.device) -> torch.Generator:
    """Only the data-parallel rank is in its key, so tensor-parallel peers draw the same."""
    mode, step, rank = "train" if model.training else "eval", state.train_state.step, 0
    if distributed.is_initialized():
        # Bridge's DiffusionGemma keeps its groups on the language model inside it.
        rank = distributed.get_rank(_wrapped(model, "language_model").pg_collection.dp)
    index = next_microbatch_index(mode, step)
    seed = noise_seed(seed=state.cfg.rng.seed, mode=mode, step=step, microbatch=index, dp_rank=rank)
    return torch.Generator(device).manual_seed(seed)


def _wrapped(model: Any, name: str) -> Any:
    """An attribute of the model, or of the one inside its wrappers."""
    return getattr(model, name) if hasattr(model, name) else _wrapped(model.module, name)
