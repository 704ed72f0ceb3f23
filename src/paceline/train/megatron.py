"""Training on Megatron Core, on one rank: a model that objectives can run, and its optimizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.core import dist_checkpointing, distributed, parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from paceline.seqpack import Head, InputError, Objective, PackedBatch, packed_attention, to_thd

_FUSIONS = ("apply_rope_fusion", "masked_softmax_fusion", "persist_layer_norm")


class _PackedAttention(nn.Module):
    """Without Transformer Engine, Megatron's attention refuses packed rows."""

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__()
        if config.window_size:
            raise InputError("On Megatron, a sliding window needs Transformer Engine.")
        self.scale = config.softmax_scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Tensor:
        lengths = options["packed_seq_params"].cu_seqlens_q.diff().tolist()
        return packed_attention(q, k, v, lengths, scale=self.scale)


class MegatronModel(nn.Module):
    """Bridge's conversion of a Hugging Face checkpoint. Start `torch.distributed` first."""

    is_activation_checkpointing = True  # Megatron decides what to recompute.

    def __init__(self, name: str | Path, dtype: torch.dtype) -> None:
        super().__init__()
        if torch.distributed.get_world_size() > 1:
            raise InputError("The Megatron back end runs on one rank.")
        self.bridge = AutoBridge.from_hf_pretrained(str(name), torch_dtype=dtype)
        provider = self.bridge.to_megatron_provider()
        provider.params_dtype, provider.bf16 = dtype, dtype == torch.bfloat16
        provider.fp16 = provider.gradient_accumulation_fusion = False
        provider.moe_grouped_gemm = False  # Quantizers are found beside a weight of their own.
        provider.calculate_per_token_loss = True
        provider.finalize_model_grads_func = distributed.finalize_model_grads
        if not HAVE_TE:
            spec = get_gpt_layer_local_spec(
                provider.num_moe_experts,
                qk_layernorm=provider.qk_layernorm,
                normalization="RMSNorm",
            )
            spec.submodules.self_attention.submodules.core_attention = _PackedAttention
            provider.transformer_layer_spec = spec
            for fusion in _FUSIONS:
                setattr(provider, fusion, False)
        provider.finalize()
        [self.module] = provider.provide_distributed_model(
            wrap_with_ddp=False, use_cpu_initialization=True, mixed_precision_wrapper=None
        )
        self.module.to("cuda" if torch.cuda.is_available() else "cpu", dtype)
        self.config = self.module.config

    def final_states(self, batch: PackedBatch) -> Tensor:
        row = to_thd(batch)
        states = self.module(
            row.input_ids,
            row.position_ids,
            None,
            packed_seq_params=PackedSeqParams(**row.packed_seq_params),
            output_processor=lambda hidden_states, **_: hidden_states,
        )
        return states[:, 0]

    def head(self) -> Head:
        if self.module.share_embeddings_and_output_weights:
            return Head(self.module.shared_embedding_or_output_weight())
        return Head(self.module.output_layer.weight)

    def set_input_tensor(self, tensor: Any) -> None:
        self.module.set_input_tensor(tensor)


class MegatronTrainer:
    """Megatron's gradient buffers, schedule and Adam. Quantize the model before making it."""

    def __init__(
        self, model: MegatronModel, learning_rate: float, max_grad_norm: float = 1
    ) -> None:
        self.model, config = model, model.config
        buffers = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self.ddp = distributed.DistributedDataParallel(config, buffers, model)
        settings = OptimizerConfig(
            lr=learning_rate,
            weight_decay=0,
            clip_grad=max_grad_norm,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
        )
        self.optimizer = get_megatron_optimizer(settings, [self.ddp])

    def step(
        self, objective: Objective[Any], microbatches: Sequence[PackedBatch]
    ) -> dict[str, float]:
        """Returns the means of the loss and the metrics, `tokens` and `grad_norm`."""

        def forward(batches: Iterator[PackedBatch], _: nn.Module) -> Any:
            loss, count, metrics = objective(self.model, next(batches))
            figures = {"loss": loss.detach().clone(), "tokens": count, **metrics}
            return loss, lambda loss: (loss, count.int(), figures)

        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        parts = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(microbatches),
            model=[self.ddp],
            num_microbatches=len(microbatches),
            seq_length=max(len(batch.input_ids) for batch in microbatches),
            micro_batch_size=1,
            forward_only=False,
        )
        sums = {name: float(sum(part[name] for part in parts)) for name in parts[0]}
        gradients: Any = [p.main_grad for p in self.model.parameters() if p.requires_grad]  # type: ignore[attr-defined]
        if not (sums["loss"] + nn.utils.get_total_norm(gradients)).isfinite():
            raise FloatingPointError("The step's loss or gradient is not finite.")
        _, norm, _ = self.optimizer.step()
        means = {name: total / max(sums["tokens"], 1) for name, total in sums.items()}
        return means | {"tokens": sums["tokens"], "grad_norm": float(norm)}

    def save(self, folder: Path) -> None:
        """The weights and the optimizer, as a distributed checkpoint. Quantizers are left out."""
        (folder / "megatron").mkdir()
        dist_checkpointing.save(self._sharded(loading=False), str(folder / "megatron"))

    def load(self, folder: Path) -> None:
        state = dist_checkpointing.load(self._sharded(loading=True), str(folder / "megatron"))
        for name, parameter in self.model.module.named_parameters():
            if name in state["model"]:
                parameter.data.copy_(state["model"][name])
        self.optimizer.load_state_dict(state["optimizer"])

    def _sharded(self, loading: bool) -> dict[str, Any]:
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        whole = self.model.module.sharded_state_dict(metadata={"dp_cp_group": group})
        own = {k: v for k, v in whole.items() if "_quantizer" not in k and "_extra_state" not in k}
        state = self.optimizer.sharded_state_dict({"model": own}, is_loading=loading)
        return {"model": own, "optimizer": state}
