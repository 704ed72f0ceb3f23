"""A small DiffusionGemma with random weights, which reads and writes bytes."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paceline.pipelines.recipe import Shape

NAME = "random"
_SPECIAL = ["<|pad|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_HEAD = 32


def byte_tokenizer() -> Any:
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|end|>", chat_template=_TEMPLATE
    )


def text_settings(shape: Shape) -> dict[str, Any]:
    """For DiffusionGemma's text config, and for Gemma 4's."""
    heads = shape.width // _HEAD
    # The published frequencies are for long texts, and hardly tell near places apart.
    rotation = {"rope_type": "default", "rope_theta": 100.0}
    return {
        "vocab_size": len(_SPECIAL) + 256,
        "hidden_size": shape.width,
        "intermediate_size": shape.width,
        "num_hidden_layers": shape.layers,
        "layer_types": ["sliding_attention"] * (shape.layers - 1) + ["full_attention"],
        "rope_parameters": {"sliding_attention": rotation, "full_attention": dict(rotation)},
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "num_global_key_value_heads": heads,
        "head_dim": _HEAD,
        "global_head_dim": _HEAD,
        "num_experts": 2,
        "top_k_experts": 1,
        "moe_intermediate_size": shape.width,
        "max_position_embeddings": 4096,
        "bos_token_id": None,
    }


@torch.no_grad()
def soften(model: torch.nn.Module) -> None:
    """Gemma scales neither attention nor a block's output, so new norms must start small."""
    for name, parameter in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.fill_(_HEAD**-0.25)
        elif name.endswith(
            ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")
        ):
            parameter.fill_(0.3)


def write_random_model(shape: Shape, seed: int, folder: Path) -> Path:
    # The class always has a vision tower. This one is never used.
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "position_embedding_size": 1}
    vision |= dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 8)
    vision |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "patch_size"], 1)
    config = transformers.DiffusionGemmaConfig(
        text_config=text_settings(shape), vision_config=vision, canvas_length=shape.canvas
    )
    torch.manual_seed(seed)
    model: Any = transformers.DiffusionGemmaForBlockDiffusion(config)
    soften(model.model.decoder)
    model.generation_config.update(pad_token_id=0, eos_token_id=1)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
