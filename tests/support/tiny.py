"""Tiny random models and made-up prompts, for the tests of every package."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from paceline.draft import new_draft

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": _LLAMA3_ROPE},
    "mistral": {"sliding_window": 24},
    "qwen2": {"head_dim": 16},  # Has biases, and a head size with no CPU kernel.
    "qwen3": {
        "head_dim": 64,
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 2,
    },
}
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 258,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
# Targets for a draft, which are not quantized.
OTHER_FAMILIES = {
    "qwen3_moe": _EXPERTS | {"num_experts_per_tok": 2, "head_dim": 32},
    "gemma4_text": _GEMMA4,
    "gemma4": _GEMMA4
    | _EXPERTS
    | {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
}
GEMMA3 = {key: _GEMMA4[key] for key in ("head_dim", "sliding_window", "layer_types")}
METHODS = ("eagle3", "dflash", "dspark")
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ opening }}{% endif %}"
)


def config(family="llama", **changes):
    sizes = {
        "vocab_size": 258,
        "hidden_size": 128,
        "intermediate_size": 176,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.08,  # Large enough that attention changes the answer.
        "bos_token_id": None,
        "eos_token_id": 257,
    }
    sizes |= FAMILIES.get(family, {}) | changes
    if family == "gemma4":  # the multimodal wrapper
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        vision |= {"position_embedding_size": 8, "head_dim": 8}
        return AutoConfig.for_model(family, text_config=sizes, vision_config=vision)
    return AutoConfig.for_model(family, **sizes)


def model(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    made = AutoModelForCausalLM.from_config(config(family, **changes), dtype=dtype)
    for parameter in made.requires_grad_(False).parameters():
        if parameter.ndim == 1:  # Norms start as ones and biases as zeros, which would hide faults.
            parameter += 0.1 * torch.randn_like(parameter)
    return made.eval()


def target(family, **changes):
    """Of `FAMILIES` or `OTHER_FAMILIES`."""
    return model(family, **OTHER_FAMILIES.get(family, {}) | changes)


def draft(target, vocabulary=None, method="eagle3", **shape):
    vocabulary = torch.arange(1, 258, 3) if vocabulary is None else vocabulary
    made = new_draft(method, target, vocabulary, num_key_value_heads=2, **shape)
    with torch.no_grad():
        for parameter in made.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return made


def tokenizer():
    """One token a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=_TEMPLATE
    )


def save(folder, family="llama", **changes):
    target(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def token_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


def questions(count, seed=0):
    pick = random.Random(seed)
    owners = ["A farmer", "A shop", "The school", "A baker", "The museum"]
    things = ["apples", "books", "chairs", "eggs", "tickets", "pencils"]
    changes = ["buys {} more", "sells {}", "gives away {}", "finds {} more"]
    return [
        f"{pick.choice(owners)} has {pick.randint(20, 99)} {thing} and "
        f"{pick.choice(changes).format(pick.randint(2, 19))}. How many {thing} are there now?"
        for thing in pick.choices(things, k=count)
    ]


def write_questions(path, count, seed=0):
    path.write_text("".join(json.dumps({"question": q}) + "\n" for q in questions(count, seed)))
    return path
