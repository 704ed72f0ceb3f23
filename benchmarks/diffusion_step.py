"""DiffusionGemma's training step, from random weights.

    python benchmarks/diffusion_step.py speed   # every canvas in one pass, beside one canvas a pass
    python benchmarks/diffusion_step.py loss    # the loss's memory at a vocabulary of 262,144
    python benchmarks/diffusion_step.py recipe  # the 26B recipe's step, on an 80 GB GPU

A GPU runs the published widths in bfloat16, and a CPU an eighth of them in float32.
"""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForImageTextToText, DiffusionGemmaConfig

from paceline import train as loop
from paceline.diffusion import (
    CanvasCollator,
    Settings,
    corrupt_canvas,
    diffusion_loss_function,
    diffusion_objective,
    lora_targets,
)
from paceline.diffusion.objective import canvas_loss
from paceline.seqpack import Example, Head
from stepping import DEVICE, Tick, now, step_memory

LENGTH, VOCABULARY, CAP, EOS = 256, 262_144, 30.0, 1
DTYPE, NARROWING = (torch.bfloat16, 1) if DEVICE.type == "cuda" else (torch.float32, 8)


def config(layers: int, narrowing: int) -> Any:
    """The published shapes. Narrowed, the head keeps about its share of the work."""
    widths = {"hidden_size": 2816, "intermediate_size": 2112, "moe_intermediate_size": 704}
    widths |= {"head_dim": 256, "global_head_dim": 512, "num_experts": 128}
    text = {name: width // narrowing for name, width in widths.items()}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    text |= {"num_hidden_layers": layers, "top_k_experts": 8, "sliding_window": 1024}
    text["vocab_size"] = VOCABULARY * layers // 30 // narrowing // 64 * 64
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1}
    return DiffusionGemmaConfig(text_config=text, vision_config=vision, image_token_id=VOCABULARY)


def random_model(layers: int, narrowing: int) -> Any:
    with DEVICE:
        made = AutoModelForImageTextToText.from_config(config(layers, narrowing), dtype=DTYPE)
    return made.train()


def examples_of(ids: Tensor, start: int, stop: int | None = None) -> list[Example]:
    return [Example(row, torch.arange(len(row)) >= start) for row in ids[:, :stop]]


def bridge_loss() -> Callable[..., Any]:
    """Bridge's own file, if it is installed. Its package would import Transformer Engine."""
    found = importlib.util.find_spec("megatron")
    for folder in (found and found.submodule_search_locations) or ():
        if (path := Path(folder, "bridge/models/diffusion_gemma/loss.py")).exists():
            spec: Any = importlib.util.spec_from_file_location("bridge_loss", path)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return lambda output, **options: module.diffusion_sft_loss(*output, **options).sum()
    print("Bridge is not installed, so Paceline's loss on whole logits stands in for it.")
    return lambda output, **options: diffusion_loss_function(output, **options)[0]


def paceline_step(model: Any, ids: Tensor, prompt: int, chosen: bool, span: int) -> None:
    """Each pass scores `span` tokens of the answers."""
    collate = CanvasCollator(model.config, EOS, Settings(self_conditioning=chosen))
    for start in range(prompt, ids.shape[1], span):
        batch = collate(examples_of(ids, start, start + span), DEVICE, step=0)
        diffusion_objective(model, batch).sum_loss.backward()


def stock_step(
    model: Any, ids: Tensor, prompt: int, chosen: bool, loss: Callable[..., Any], as_bridge: bool
) -> None:
    """Bridge makes a whole first pass for every example. Otherwise it is made only as needed."""
    size, ids = model.config.text_config.vocab_size, ids.to(DEVICE)
    for start in range(prompt, ids.shape[1], LENGTH):
        x0, mask = ids[:, start : start + LENGTH], torch.ones_like(ids[:, :LENGTH])
        xt, t = corrupt_canvas(x0, mask, vocab_size=size)
        encoded, first = model.model.encoder(ids[:, :start]), None
        cached = {"past_key_values": encoded.past_key_values}
        if chosen or as_bridge:
            with torch.no_grad():
                context = {"input_ids": ids[:, :start]} if as_bridge else cached
                first = model(decoder_input_ids=xt, **context).logits
        logits = model(decoder_input_ids=xt, self_conditioning_logits=first, **cached).logits
        clean = model.model.encoder(x0[:, :-1], **cached).last_hidden_state
        following = capped(model.lm_head(torch.cat([encoded.last_hidden_state[:, -1:], clean], 1)))
        total = loss((logits, x0, xt, t, mask), variant="base-sft", vocab_size=size)
        (total + len(x0) * F.cross_entropy(following.flatten(0, 1), x0.flatten())).backward()


def capped(logits: Tensor) -> Tensor:
    return CAP * torch.tanh(logits.float() / CAP)


def speed(given: argparse.Namespace) -> None:
    model, loss = random_model(given.layers, NARROWING), bridge_loss()
    answer = given.canvases * LENGTH
    ways: dict[str, Any] = {
        "Paceline, one pass": partial(paceline_step, span=answer),
        "One canvas a pass, Bridge's passes": partial(stock_step, loss=loss, as_bridge=True),
        "One canvas a pass, transformers' cache": partial(stock_step, loss=loss, as_bridge=False),
        "One canvas a pass, Paceline": partial(paceline_step, span=LENGTH),
    }
    for prompt in given.prompts:
        ids = torch.randint(model.config.text_config.vocab_size, (given.examples, prompt + answer))
        seconds = dict.fromkeys(ways, 0.0)
        for index in range(-1, 2 * given.pairs):  # One to warm up, then half self-conditioned.
            for name, step in ways.items():
                model.zero_grad()
                started = now()
                step(model, ids, prompt, index % 2)
                seconds[name] += (now() - started) * (index >= 0)
        print(f"A prompt of {prompt} tokens and {given.canvases} canvases:")
        for name, took in seconds.items():
            rate = 2 * given.pairs * given.examples * answer / took
            print(
                f"  {name:40}{rate:9,.0f} scored tokens/s{took / next(iter(seconds.values())):6.2f}"
            )


def loss_memory(given: argparse.Namespace) -> None:
    """From the final states to their gradients, beyond the weight itself."""
    peer, width, rows = bridge_loss(), 2816 if NARROWING == 1 else 64, given.canvases * LENGTH
    weight = torch.randn(VOCABULARY, width, device=DEVICE, dtype=DTYPE).div_(width**0.5)
    states = torch.randn(rows, width, device=DEVICE, dtype=DTYPE, requires_grad=True)
    collate = CanvasCollator(config(30, 1), EOS, Settings(encoder_loss_weight=0))
    batch = collate(examples_of(torch.randint(VOCABULARY, (1, 1 + rows)), 1), DEVICE, step=0)

    def ours() -> Tensor:
        return canvas_loss(states[:0], states, Head(weight, softcap=CAP), batch).sum_loss / LENGTH

    def theirs() -> Tensor:
        logits = capped(states @ weight.T).view(given.canvases, LENGTH, -1)
        output = logits, batch.x0, batch.xt, batch.t, torch.ones_like(batch.x0)
        return peer(output, variant="base-sft", vocab_size=VOCABULARY)

    def run(loss: Callable[[], Tensor], tick: Tick) -> None:
        tick()
        for _ in range(2):
            loss().backward()
            weight.grad = states.grad = None
            tick()

    with torch.no_grad():
        torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=0)
    for trained in (False, True):
        weight.requires_grad_(trained)
        resting = torch.cuda.memory_allocated() / 1e9 if DEVICE.type == "cuda" else 0
        own, other = (step_memory(partial(run, loss)) - resting for loss in (ours, theirs))
        print(
            f"{given.canvases} canvases, a {'trained' if trained else 'frozen'} head of width "
            f"{width}: {own:.2f} GB beside {other:.2f} GB, {own / other:.2f} of it"
        )


def recipe(given: argparse.Namespace) -> None:
    """LoRA with checkpointing, on one row of 8,192 tokens of text and canvases."""
    model = random_model(30, NARROWING)
    print(f"{model.num_parameters() / 1e9:.2f}B parameters")
    get_peft_model(model, LoraConfig(r=16, target_modules=lora_targets(model)))
    model.activation_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    collate = CanvasCollator(model.config, EOS)
    examples = examples_of(torch.randint(model.config.text_config.vocab_size, (4, 1280)), 512)
    rows = ([collate(examples, DEVICE, step=step)] for step in range(6))
    for step in loop.train(model, diffusion_objective, rows, [optimizer], loop.Schedule(6)):
        peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if NARROWING == 1 else ""
        print(f"Loss {step.loss:.2f}, {step.tokens / step.seconds:,.0f} scored tokens/s{peak}")


if __name__ == "__main__":
    parts = {"speed": speed, "loss": loss_memory, "recipe": recipe}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--canvases", type=int, default=4)
    parser.add_argument("--prompts", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--examples", type=int, default=1, help="in a pass")
    parser.add_argument("--pairs", type=int, default=1, help="of timed steps")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    parts[arguments.part](arguments)
