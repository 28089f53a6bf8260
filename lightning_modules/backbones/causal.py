"""The `transformers` causal language models as a Backbone."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from datamodules.batch import Direction, Passes
from datamodules.batching import PassCosts
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.roomy_cache import decoding_cache
from lightning_modules.backbones.stock import StockBackbone, cache_argument
from lightning_modules.inference.decoding import Steps
from retort_core.devices import sent
from retort_core.errors import UserError

# What configs call each rate.
_DROPOUTS = (
    ("dropout", "resid_pdrop", "embd_pdrop", "hidden_dropout", "resid_dropout", "embed_dropout"),
    ("attention_dropout", "attn_pdrop"),
    ("activation_dropout",),
)


class Causal(StockBackbone):
    """A subclass may override `states` and `logits`: training and decoding both go through them."""

    auto_class = AutoModelForCausalLM

    def __init__(self, model: Any, tokenizer: DialogueTokenizer) -> None:
        super().__init__(model, tokenizer)
        self._arguments = set(inspect.signature(model.base_model.forward).parameters)
        self._cache_argument = cache_argument(model.base_model)

    @classmethod
    def shape_of(cls, config: Any) -> Shape:
        return Shape(False, getattr(config, "max_position_embeddings", None), config.num_hidden_layers, False)

    @classmethod
    def training_config(
        cls, config: Any, dropout: float, attention: float, activation: float
    ) -> dict[str, Any]:
        rates = zip(_DROPOUTS, (dropout, attention, activation), strict=True)
        changes: dict[str, Any] = {
            name: rate for names, rate in rates for name in names if hasattr(config, name)
        }
        if getattr(config, "activation_function", None) == "gelu_new":
            changes["activation_function"] = "gelu_pytorch_tanh"  # the same function, as one operator
        return changes

    @torch.no_grad()
    def check(self) -> None:
        ids, problem = torch.arange(8)[None], f"Retort cannot use a {self.model.config.model_type} model:"
        if self._cache_argument not in self._arguments:
            raise UserError(f"{problem} it keeps no cache of keys and values.")
        was_training = self.training
        self.eval()
        ours, theirs = self.logits(self.states(ids, torch.ones_like(ids))), self.model(ids).logits
        earlier = self.model(ids[:, :4]).logits
        self.train(was_training)
        if not torch.allclose(earlier, theirs[:, :4], rtol=1e-3, atol=1e-2):
            raise UserError(f"{problem} it reads ahead, so it is no causal model.")
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-3):
            raise UserError(f"{problem} its logits are not those of its output layer.")

    def pass_costs(self, device: torch.device) -> PassCosts:
        return PassCosts(enough_tokens=1024) if device.type == "cpu" else super().pass_costs(device)

    def states(self, ids: Tensor, mask: Tensor, cache: Any = None) -> Tensor:
        """(rows, length of `ids`, width). `mask` covers the cached positions too."""
        inputs = {"attention_mask": mask, self._cache_argument: cache, "use_cache": cache is not None}
        if cache is not None and "position_ids" in self._arguments:
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return self.model.base_model(input_ids=ids, **inputs).last_hidden_state

    def target_states(self, direction: Direction) -> Tensor:
        ids, places = (
            sent(own, direction.prefix.device) for own in direction.passes or _a_pass_each(direction)
        )
        # Padding on the right needs no mask, as attention is causal.
        return self.states(ids, torch.ones_like(ids)).flatten(0, 1)[places]

    def logits(self, states: Tensor) -> Tensor:
        config, logits = self.model.config, self.model.get_output_embeddings()(states).float()
        if (scale := (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)) != 1:
            logits = logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * (logits / cap).tanh() if cap else logits

    def start(self, direction: Direction, key_layer: str) -> Steps:
        return _CachedSteps(self, direction)


def _a_pass_each(direction: Direction) -> Passes:
    source, prefix, target = direction.source, direction.prefix, direction.target
    ids = torch.cat([source.ids, prefix, target.ids[:, :-1]], dim=1)
    real = torch.cat([source.mask, torch.ones_like(prefix, dtype=torch.bool), target.mask[:, 1:]], dim=1)
    ids = ids.gather(1, (~real).argsort(dim=1, stable=True))[:, : int(real.sum(dim=1).max())]
    starts = torch.arange(len(ids), device=ids.device) * ids.shape[1] + source.lengths + prefix.shape[1] - 1
    return Passes(ids, (starts[:, None] + torch.arange(target.ids.shape[1], device=ids.device))[target.mask])


class _CachedSteps:
    """The sources are padded on the left, and read with the prefix."""

    def __init__(self, backbone: Causal, direction: Direction) -> None:
        order = direction.source.mask.argsort(dim=1, stable=True)
        self.backbone, self.cache = backbone, decoding_cache(backbone.model.config, order.device)
        self.unread, self.mask = (
            own.gather(1, order).long() for own in (direction.source.ids, direction.source.mask)
        )

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        self.mask = torch.cat([self.mask, torch.ones_like(ids)], dim=1)
        if self.unread.shape[1]:
            ids, self.unread = torch.cat([self.unread, ids], dim=1), self.unread[:, :0]
        states = self.backbone.states(ids, self.mask, self.cache)[:, -1]
        return self.backbone.logits(states), states

    def select(self, rows: Tensor, same_sources: bool) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]
