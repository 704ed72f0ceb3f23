"""A language model's output layer, as the losses take it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from paceline.seqpack.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Head:
    """Logits are `z = scale * (hidden @ weight.T + bias)`, then `softcap * tanh(z / softcap)`."""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "Head":
        """A transformers model's head, with the scale and soft cap that its config gives.

        A model of another kind has a `head()` of its own.
        """
        if callable(own := getattr(type(model), "head", None)):
            return own(model)
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        # ModelOpt converts every linear layer, and then switches off those that it leaves alone.
        quantizers = [m for name, m in layer.named_children() if name.endswith("_quantizer")]
        if any(q.is_enabled for q in quantizers) if quantizers else type(layer) is not nn.Linear:
            raise InputError(
                f"The model's head is a {type(layer).__name__}, not a plain linear layer. "
                "Leave it out of LoRA and quantization."
            )

        def factor(name: str) -> float:
            return getattr(config, name, None) or 1.0

        scale = factor("logit_scale") * factor("lm_head_multiplier") / factor("logits_scaling")
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(layer.weight, layer.bias, scale, softcap)

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        """Logits in at least float32, with no gradient. `out` is reused for the product."""
        with torch.no_grad():
            logits = torch.matmul(hidden.to(self.weight.dtype), self.weight.T, out=out)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            if self.bias is not None:
                logits += self.bias
            if self.softcap:
                return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
            return logits if self.scale == 1 else logits.mul_(self.scale)
