"""A tiny DiffusionGemma, and its loss from transformers' own forward, one canvas at a time."""

import math

import torch
import torch.nn.functional as F
from transformers import (
    DiffusionGemmaConfig,
    DiffusionGemmaForBlockDiffusion,
    DynamicCache,
    Gemma4ImageProcessorPil,
)

import tiny
from paceline.diffusion import CanvasCollator, ImageExample, Images, Settings
from paceline.seqpack import Example

EOS, OPEN_IMAGE, IMAGE, CLOSE_IMAGE, VOCABULARY = 257, 258, 259, 260, 264
LENGTH, WINDOW = 8, 12
_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text | trim if p.type == 'text' else '[<|image|>]' }}{% endfor %}{% endif %}"
)


def config(canvas_length=LENGTH, **changes):
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 2,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "sliding_window": WINDOW,
        "use_bidirectional_attention": "vision",
        "max_position_embeddings": 2048,
        "eos_token_id": EOS,
    }
    vision = {
        "model_type": "gemma4_vision",
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "patch_size": 2,
        "pooling_kernel_size": 2,
        "position_embedding_size": 160,
    }
    return DiffusionGemmaConfig(
        text_config=text | changes,
        vision_config=vision,
        canvas_length=canvas_length,
        boi_token_id=OPEN_IMAGE,
        image_token_id=IMAGE,
        eoi_token_id=CLOSE_IMAGE,
    )


def model(**changes):
    torch.manual_seed(0)
    made = DiffusionGemmaForBlockDiffusion(config(**changes))
    sides = made.model.encoder.language_model.layers, made.model.decoder.layers
    with torch.no_grad():
        for name, parameter in made.named_parameters():  # Norms start as ones, which hides faults.
            parameter += (0.1 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
            if "q_norm" in name:  # Attention has no scale of its own, and would pick single keys.
                parameter *= 0.2
        for number, twins in enumerate(zip(*sides, strict=True)):
            for layer in twins:
                layer.layer_scalar.fill_(1 - number / 8)
    return made.train()


def save(folder, **changes):
    """With a tokenizer, and what reads images. Its template sets them apart, as Gemma's may."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|image>", "<|image|>", "<image|>"], special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", _PARTS)
    processor = Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    made = model(**changes)
    made.generation_config.update(max_denoising_steps=3, eos_token_id=EOS)
    for part in (made, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def example(*turns, seed=0):
    """`turns` are the lengths of a prompt, its answer, the next prompt and so on."""
    ids = torch.randint(256, (sum(turns),), generator=torch.Generator().manual_seed(seed))
    mask = torch.cat([torch.full((size,), bool(i % 2)) for i, size in enumerate(turns)])
    return Example(ids, mask)


def with_image(plain, rows=4, columns=6):
    """An image after the first token, padded to 32 patches."""
    count = rows * columns
    grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    places = F.pad(grid, (0, 0, 0, 32 - count), value=-1)
    pixels = torch.rand(1, 32, 12, generator=torch.Generator().manual_seed(count))
    held = torch.tensor([OPEN_IMAGE, *[IMAGE] * (count // 4), CLOSE_IMAGE])
    ids = torch.cat([plain.input_ids[:1], held, plain.input_ids[1:]])
    mask = F.pad(plain.loss_mask, (len(held), 0))
    return ImageExample(ids, mask, images=Images(pixels, places[None]))


def examples():
    """Answers longer than the window, of several turns, of exactly a canvas and of one token."""
    shapes = [(15, 27), (3, 8), (3, 8), (5, 10, 4, 1, 2), (2, 17)]
    return [example(*turns, seed=seed) for seed, turns in enumerate(shapes)]


def collator(made, seed=0, **settings):
    return CanvasCollator(made.config, EOS, Settings(**settings), seed)


def canvases_of(example, length):
    """Where each canvas starts, and its answer's tokens in it."""
    found, before = [], False
    for place, (token, learned) in enumerate(
        zip(example.input_ids, example.loss_mask, strict=True)
    ):
        if learned and place:
            if not before or len(found[-1][1]) == length:
                found.append((place, []))
            found[-1][1].append(int(token))
        before = bool(learned and place)
    return found


def one_at_a_time(made, collate, examples, step=0):
    """Each canvas's loss, from whole logits. Only the noise is taken from `collate`."""
    losses = []
    for index, example in enumerate(examples):
        noise = collate([example], made.device, step=step, first_index=index)
        found = canvases_of(example, made.config.canvas_length)
        for (start, answer), xt, t in zip(found, noise.xt, noise.t.tolist(), strict=True):
            logits = canvas_logits(made, example, start, xt, noise.conditioned > 0)
            settings, x0 = collate.settings, answer + [EOS] * (len(xt) - len(answer))
            if "loo" in settings.variant:
                boost = math.log(1 + VOCABULARY * (1 - t) / t)
                logits = logits + boost * F.one_hot(xt, VOCABULARY)
            weight = 1 / (1 - t) if "reweighted" in settings.variant else 1
            weight = min(weight, settings.weight_clip or math.inf) * settings.decoder_loss_weight
            x0 = xt.new_tensor(x0)
            states = _encode(made, example, start + len(answer)).last_hidden_state[0]
            next_logits = 30 * torch.tanh(made.lm_head(states[start - 1 : -1]).float() / 30)
            next_loss = F.cross_entropy(next_logits, x0[: len(answer)])
            losses += [
                weight * F.cross_entropy(logits, x0) + settings.encoder_loss_weight * next_loss
            ]
    return torch.stack(losses)


def canvas_logits(made, example, start, xt, conditioned=False):
    """As `generate` gets them: from a cache of the tokens before `start`."""
    inputs = {"past_key_values": _encode(made, example, start).past_key_values}
    inputs["decoder_input_ids"] = xt[None]
    if conditioned:
        with torch.no_grad():
            inputs["self_conditioning_logits"] = made(**inputs).logits
    return made(**inputs).logits[0]


def _encode(made, example, stop):
    ids, encoder = example.input_ids[None, :stop].to(made.device), made.model.encoder
    inputs = {"past_key_values": DynamicCache(config=made.config.text_config)}
    inputs["position_ids"] = torch.arange(stop, device=made.device)[None]
    # Left to itself the encoder masks images causally. `generate` passes it these masks.
    inputs["attention_mask"] = encoder.create_masks_for_generate(
        made.config,
        encoder.get_input_embeddings()(ids),
        None,
        mm_token_type_ids=ids == IMAGE,
        **inputs,
    )
    if isinstance(example, ImageExample):
        moved = [x.to(made.device) for x in example.images]
        inputs["pixel_values"], inputs["image_position_ids"] = moved
    return encoder(ids, **inputs)


def gradients(made, loss):
    made.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in made.named_parameters() if p.grad is not None}


def assert_same_gradients(ours, theirs, tolerance=2e-4):
    """A gradient that one side lacks must be zero on the other."""
    assert len(ours) > 10
    for name in ours.keys() | theirs.keys():
        a, b = (side.get(name, torch.zeros(())).cpu() for side in (ours, theirs))
        assert (a - b).norm() <= tolerance * b.norm() + 1e-7, name
