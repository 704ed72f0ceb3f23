"""The embedded engine."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from math import prod
from typing import Literal

import torch
from transformers import PreTrainedModel

from paceline.draft import Draft, draft_from_weights
from paceline.quant import StoredLinear, from_weights
from paceline.seqpack import InputError
from paceline.specdecode.cache import cache_shapes
from paceline.specdecode.compilation import Compiler
from paceline.specdecode.completion import Acceptance, Completion, Decoding
from paceline.specdecode.decoding import Batch
from paceline.specdecode.engine import Engine, Weights
from paceline.specdecode.kernels.threads import match_torch_threads
from paceline.specdecode.lookup import Lookup
from paceline.specdecode.pacing import Pacer
from paceline.specdecode.proposer import Drafter, drafter_for
from paceline.specdecode.target import Target


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU. A CPU gets float32, since most of them emulate bfloat16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


class EmbeddedEngine(Engine):
    """Generates in this process, from a float model or one that `load_quantized` returned.

    `model` and `draft` are left unchanged. `stop_tokens` defaults to the model's generation
    config. With `compiled=False` it starts at once, needs no C++ compiler, and runs more slowly.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        draft: Draft | Literal["ngram"] | None = None,
        *,
        device: torch.device | str = "cpu",
        stop_tokens: Collection[int] | None = None,
        compiled: bool = True,
    ) -> None:
        self.device, self._config = torch.device(device), model.config
        if stop_tokens is None:
            ends = model.generation_config.eos_token_id
            stop_tokens = [ends] if isinstance(ends, int) else ends or []
        self.stop_tokens = frozenset(stop_tokens)
        text = model.config.get_text_config()
        self.context_length, self.vocab_size = text.max_position_embeddings, text.vocab_size
        self._format = next((m.format for m in model.modules() if type(m) is StoredLinear), None)
        self._compiler = Compiler() if compiled else None
        self._pacer, self._runs = Pacer(self.device), Counter[int]()
        self._draft = draft if isinstance(draft, Draft) else None
        if self._draft:
            self._draft.config.check_fits(model.config)
        elif draft not in (None, "ngram"):
            raise InputError(f'The draft is {draft!r}. Give what load_draft returned, or "ngram".')
        if self.device.type == "cpu":
            match_torch_threads()
        self.proposer: Drafter | Lookup | None = Lookup() if draft == "ngram" else None
        self._load(model)

    def _load(self, model: PreTrainedModel) -> None:
        """Nothing is replaced until all is built. A head that was shared stays shared."""
        target = Target(model, self.device, compute_dtype(self.device), self._compiler)
        if self._draft:
            shared = getattr(self.proposer, "shares_head", False)
            self.proposer = drafter_for(self._draft, target, self._compiler, own_head=not shared)
        self.target = target

    def cache_bytes(self, length: int) -> int:
        """The cache that one sequence of `length` tokens needs."""
        shapes = cache_shapes(self.target.config, 1, length)
        return sum(map(prod, shapes)) * self.target.dtype.itemsize

    def acceptance(self) -> Acceptance:
        return Acceptance.of_runs(self._runs, max(self._runs, default=0))

    def _stream(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> Iterator[Completion]:
        proposer = self.proposer if decoding.speculative_tokens else None
        if decoding.speculative_tokens and proposer is None:
            raise InputError("speculative_tokens needs an engine with a draft.")
        if proposer and proposer.taps and decoding.keep_states not in (None, (), proposer.taps):
            raise InputError(f"With a draft, keep_states can name only its own, {proposer.taps}.")
        batch = Batch(
            self.target,
            proposer,
            self._pacer,
            decoding,
            self.stop_tokens,
            slots=min(decoding.batch_size, len(prompts)),
            length=min(max(map(len, prompts)) + decoding.max_new_tokens, self.context_length),
        )

        # Triton launches on the current device, whichever the tensors are on.
        on_device = partial(torch.accelerator.device_index, self.device.index)

        def step() -> list[Completion]:
            with on_device():
                grown = batch.step()
            self._runs.update(completion.accepted[-1] for completion in grown)
            return grown

        for index, prompt in enumerate(prompts):
            while not batch.free:
                yield from step()
            completion = Completion(index, list(prompt))
            with on_device():
                batch.admit(completion, self._limit(prompt, decoding))
            yield completion
        while batch.running:
            yield from step()

    def _refit(self, weights: Weights, draft: bool) -> None:
        """Answers that are under way end on the weights that they began with."""
        if draft and self._draft is None:
            raise InputError("The engine has no trained draft to refit.")
        held = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights}
        if draft and self._draft:
            head, old = self.target.stored_head.weight, dict(self._draft.named_parameters())
            if getattr(self.proposer, "shares_head", False):
                del old["lm_head.weight"]
            for name in old.keys() & {"embed_tokens.weight", "lm_head.weight"}:
                held.setdefault(name, old[name].detach())
            new = draft_from_weights(self._draft.config, held, head, "the stream")
            self.proposer, self._draft = drafter_for(new, self.target, self._compiler), new
        else:
            self._load(from_weights(self._config, held, self._format))
