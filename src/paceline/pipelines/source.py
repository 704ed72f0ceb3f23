"""The user's model: refusing early what cannot be used, and loading the rest."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CompressedTensorsConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from paceline.draft import Draft
from paceline.pipelines.adapters import adapter_base, merged
from paceline.pipelines.finding import open_tokenizer, reading, reason
from paceline.quant import check_export, load_quantized, own_format, save_quantized
from paceline.seqpack import InputError, Prompt
from paceline.specdecode import EmbeddedEngine, check_prompts, check_supported

DIFFUSION_GEMMA = "diffusion_gemma"
_WEIGHTS = "model*.safetensors"
_COMPRESSED = "compressed-tensors"


@dataclass(frozen=True)
class Source:
    name: str  # a Hub name, or an absolute path
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    context: int | None
    base: str | None = None  # the model that `name` adapts, if it is a LoRA adapter
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    _maker: ClassVar[Any] = AutoModelForCausalLM

    @classmethod
    def open(cls, model: str | Path) -> Self:
        """Read a model's config and tokenizer, but not its weights."""
        with reading(model) as name:
            if base_name := adapter_base(Path(name)):
                return cls._open_adapter(name, base_name)
            if Path(name).exists() and not Path(name, "config.json").is_file():
                raise InputError(
                    f"{model} has no config.json. Name a transformers checkpoint's folder."
                )
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        cls._check_kind(config, model)
        return cls(name, config, *open_tokenizer(model))

    @staticmethod
    def _check_kind(config: PreTrainedConfig, model: str | Path) -> None:
        if config.model_type == DIFFUSION_GEMMA:
            raise InputError(
                f"{model} is a diffusion model. Only `generate` and a `diffusion` recipe take it."
            )
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(f"{model} is a {config.model_type} model, which does not write text.")

    @classmethod
    def _open_adapter(cls, name: str, base_name: str) -> Self:
        try:
            if Path(base_name, "adapter_config.json").exists():
                raise InputError(f"{base_name} holds an adapter too. Merge that one first.")
            base = cls.open(base_name).unquantized()
        except InputError as error:
            raise InputError(f"The base model in {name}/adapter_config.json: {error}") from error
        has_own = Path(name, "tokenizer_config.json").exists()
        tokenizer = open_tokenizer(name)[0] if has_own else base.tokenizer
        return replace(base, name=name, tokenizer=tokenizer, base=base.name)

    @property
    def inputs(self) -> list[str]:
        return [self.name, *([self.base] if self.base else [])]

    @property
    def quantization(self) -> dict[str, Any]:
        return getattr(self.config, "quantization_config", None) or {}

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32

    def unquantized(self) -> Self:
        if self.quantization:
            raise InputError(
                f"{self.name} is already quantized. Name the model that it was made from."
            )
        return self

    def for_engine(self) -> "Source":
        """Refuse what the embedded engine cannot chat with."""
        check_supported(self.config)
        if not self.tokenizer.chat_template:
            raise InputError(f"{self.name} has no chat template. Name an instruction-tuned model.")
        if self.quantization and (kind := self.quantization.get("quant_method")) != _COMPRESSED:
            raise InputError(
                f"{self.name} is quantized with {kind}, and Paceline reads only {_COMPRESSED}. "
                "Name the model that it was made from."
            )
        return self

    def encode(self, prompt: Prompt) -> list[int]:
        return prompt.encode(self.tokenizer, self.template_arguments)

    def check_prompts(self, prompts: Sequence[list[int]]) -> None:
        """As an engine will, but before it has taken its time to start."""
        text = self.config.get_text_config()
        check_prompts(prompts, text.max_position_embeddings, text.vocab_size)

    @property
    def parameters(self) -> int:
        with torch.device("meta"):
            return int(self._maker.from_config(self.config).num_parameters())

    def download(self) -> Path:
        folder = name = self.base or self.name
        if not Path(folder).exists():
            try:
                folder = snapshot_download(name, allow_patterns=["*.json", _WEIGHTS])
            except OSError as error:
                raise InputError(f"Cannot download {name}: {reason(error)}") from error
        if not any(Path(folder).glob(_WEIGHTS)):
            raise InputError(f"{name} has no safetensors weights. Pickles are never loaded.")
        return Path(folder)

    def load(self, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
        """The model on the CPU in floats, by default of its stored dtype. An adapter is merged."""
        options: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False}
        if self.quantization:
            options["quantization_config"] = CompressedTensorsConfig(dequantize=True)
        with self._loading():
            loaded: Any = self._maker.from_pretrained(
                self.base or self.name, dtype=dtype, output_loading_info=True, **options
            )
            model, info = loaded
            if missing := sorted(info["missing_keys"]):  # transformers fills them in at random.
                raise InputError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}.")
            model = merged(model, Path(self.name)) if self.base else model
        return model.eval().requires_grad_(False)

    def load_served(self) -> PreTrainedModel:
        """The same, but quantized weights that Paceline wrote stay as they are."""
        if not own_format(self.config):
            return self.load()
        with self._loading():
            return load_quantized(self.download())

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise InputError(f"Cannot read the weights of {self.name}: {reason(error)}") from error

    def engine(
        self,
        target: PreTrainedModel,
        draft: Draft | Literal["ngram"] | None,
        device: torch.device,
        compiled: bool,
    ) -> EmbeddedEngine:
        engine = EmbeddedEngine(target, draft, device=device, compiled=compiled)
        if (end := self.tokenizer.eos_token_id) is not None:
            engine.stop_tokens |= {end}  # as in vLLM
        return engine

    def save(self, model: Any, folder: Path) -> None:
        """Write `model`, which came from this source, with all that a server reads beside it."""
        # transformers loads sampling settings that it then refuses to save.
        settings, model.generation_config = model.generation_config, type(model.generation_config)()
        try:
            model.save_pretrained(folder)
        finally:
            model.generation_config = settings
        settings.to_json_file(folder / "generation_config.json")
        self._save_companions(folder)

    def save_quantized(self, model: Any, folder: Path, **options: Any) -> None:
        """The same for a quantized model. What the engine can load is read back and checked."""
        save_quantized(model, folder, **options)
        if "layout" not in options:
            check_export(model, folder)
        self._save_companions(folder)

    def _save_companions(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        for path in self.download().glob("*processor_config.json"):  # for multimodal models
            shutil.copyfile(path, folder / path.name)


class DiffusionSource(Source):
    _maker = AutoModelForImageTextToText

    @staticmethod
    def _check_kind(config: PreTrainedConfig, model: str | Path) -> None:
        if config.model_type != DIFFUSION_GEMMA:
            raise InputError(f"{model} is a {config.model_type} model, not a DiffusionGemma.")

    def save(self, model: Any, folder: Path) -> None:
        """vLLM has no defaults for the sampler's settings, so transformers' are written out."""
        settings = model.generation_config
        settings.update(**settings._get_default_generation_params(), defaults_only=True)
        super().save(model, folder)
