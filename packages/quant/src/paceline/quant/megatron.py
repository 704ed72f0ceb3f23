"""The quantized worker for a Megatron Core model."""

from typing import Any, NoReturn

from torch import Tensor, nn

from paceline.quant.layers import Slot
from paceline.quant.stream import Named, cache_scales, fold, slots_by_parameter
from paceline.quant.worker import QuantPolicyWorker


class MegatronQuantPolicyWorker(QuantPolicyWorker):
    """`model` has a `final_states(batch)` for calibration, and is not yet wrapped for training.

    `bridge` is the model's `AutoBridge`. Set `ddp` to Megatron's wrapper once there is one.
    """

    def __init__(self, model: nn.Module, *arguments: Any, bridge: Any, **options: Any) -> None:
        self.bridge = bridge
        self.ddp: Any = None
        super().__init__(model, *arguments, **options)

    def enable_forward_pre_hook(self) -> None:
        """Megatron hooks every module to gather its parameters, which quantizers are not among."""
        with self.hide_tensor_quantizers():
            self.ddp.enable_forward_pre_hook()

    def disable_forward_pre_hook(self, param_sync: bool = True) -> None:
        with self.hide_tensor_quantizers():
            self.ddp.disable_forward_pre_hook(param_sync=param_sync)

    def generate(self, **options: Any) -> NoReturn:
        raise NotImplementedError(
            "A quantized Megatron model cannot generate. Send its weights to vLLM, or to "
            "paceline.specdecode.EmbeddedEngine."
        )

    def folded_weights(self) -> Named:
        """Under Hugging Face's names, and as Bridge splits them."""
        self.get_quantizer_stats()
        chunks, found = [getattr(self.model, "module", self.model)], slots_by_parameter(self.model)
        with self.hide_tensor_quantizers():
            tasks = [task for task in self.bridge.get_conversion_tasks(chunks) if task is not None]
        folding = [_Folding(task, found.get(id(task.param_weight), [])) for task in tasks]
        for name, tensor in self.bridge.export_hf_weights(
            chunks, show_progress=False, conversion_tasks=folding
        ):
            yield name, tensor
        for name, scale in cache_scales(self.model):
            layer = name.split("layers.")[1].split(".")[0]
            yield f"model.layers.{layer}.self_attn.{name.rpartition('.')[2]}", scale

    def compressed_weights(self) -> NoReturn:
        raise NotImplementedError("A Megatron model streams floats: use folded_weights.")


class _Folding:
    """One of Bridge's conversion tasks, whose weight is folded when it is read."""

    def __init__(self, task: Any, slots: list[Slot]) -> None:
        self._task, self._slots = task, slots

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    @property
    def param_weight(self) -> Tensor | None:
        weight = self._task.param_weight
        return None if weight is None else fold(self._task.param_name, weight, self._slots)
