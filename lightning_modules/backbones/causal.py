"""The `transformers` causal language models as a Backbone."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from datamodules.batch import Direction, Packed
from datamodules.batching import PassCosts
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.checks import agree, own_logits, trying_out
from lightning_modules.backbones.roomy_cache import decoding_cache, has_attention
from lightning_modules.backbones.stock import StockBackbone, cache_argument
from lightning_modules.inference.decoding import Steps
from retort_core.devices import to_device
from retort_core.errors import UserError

# What configs call each rate.
_DROPOUTS = (
    ("dropout", "resid_pdrop", "embd_pdrop", "hidden_dropout", "resid_dropout", "embed_dropout"),
    ("attention_dropout", "attn_pdrop"),
    ("activation_dropout",),
)


class Causal(StockBackbone):
    """A subclass may override `states` and `logits`: training and decoding both go through them.

    Args:
        model: A model of `AutoModelForCausalLM`.
        tokenizer: The run's tokenizer.
    """

    auto_class = AutoModelForCausalLM

    def __init__(self, model: Any, tokenizer: DialogueTokenizer) -> None:
        super().__init__(model, tokenizer)
        self._arguments = set(inspect.signature(self._body.forward).parameters)
        self._cache_argument = cache_argument(self._body)

    @property
    def _body(self) -> Any:
        """The model without its output layer. Llama 4 names none as its base."""
        base = self.model.base_model
        return getattr(base, "model", base) if base is self.model else base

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

    def check(self) -> None:
        problem = f"Retort cannot use a {self.model.config.model_type} model:"
        if self._cache_argument not in self._arguments:
            raise UserError(f"{problem} it keeps no cache of keys and values.")
        ids = torch.randint(
            min(len(self.tokenizer), 1000), (2, 8), generator=torch.Generator().manual_seed(0)
        )
        with trying_out(self.model, problem):
            theirs = own_logits(self.model, ids)
            if not agree(own_logits(self.model, ids[:, :4]), theirs[:, :4]):
                raise UserError(f"{problem} it reads ahead, so it is no causal model.")
            if not agree(self.logits(self.states(ids, torch.ones_like(ids))), theirs):
                raise UserError(f"{problem} its logits are not those of its output layer.")
            if not self._decodes_as_it_reads(ids):
                raise UserError(f"{problem} in a padded batch, its cached steps differ from its whole pass.")

    def _decodes_as_it_reads(self, ids: Tensor) -> bool:
        """Two sources of unequal length, whose rows are repeated, reordered and dropped between steps."""
        read = [ids[0, :6], ids[1, :2]]
        steps = _CachedSteps(self, ids[:, :6], torch.arange(6) < torch.tensor([[6], [2]]))
        for step, rows in enumerate([[0, 1], [0, 1, 1], [2, 0, 1], [2, 1]]):
            new = ids[step % 2, -len(rows) :, None]
            read = [torch.cat([read[row], token]) for row, token in zip(rows, new, strict=True)]
            if step:
                steps.select(torch.tensor(rows), same_sources=False)
            whole = pad_sequence(read, batch_first=True)
            states = self.states(whole, torch.ones_like(whole))[
                range(len(rows)), [len(row) - 1 for row in read]
            ]
            if not agree(steps.read(new)[0], self.logits(states)):
                return False
        return True

    def pass_costs(self, device: torch.device) -> PassCosts:
        return PassCosts(enough_tokens=1024) if device.type == "cpu" else super().pass_costs(device)

    def states(self, ids: Tensor, mask: Tensor, cache: Any = None) -> Tensor:
        """Runs the model without its output layer.

        Args:
            ids: (rows, length).
            mask: 1 at real tokens. It covers the cached positions too.
            cache: While decoding, the `transformers` cache, which this call extends.

        Returns:
            (rows, length of `ids`, width).
        """
        inputs = {"attention_mask": mask, self._cache_argument: cache, "use_cache": cache is not None}
        if cache is not None and "position_ids" in self._arguments:
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if cache is not None and not has_attention(cache):  # such a model masks its inputs, and not its past
            inputs["attention_mask"] = mask[:, -ids.shape[1] :]
        return self._body(input_ids=ids, **inputs).last_hidden_state

    def target_states(self, direction: Direction) -> Tensor:
        ids, places = (
            to_device(part, direction.prefix.device) for part in direction.packed or _unpacked(direction)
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
        return _CachedSteps(self, direction.source.ids, direction.source.mask)


def _unpacked(direction: Direction) -> Packed:
    source, prefix, target = direction.source, direction.prefix, direction.target
    ids = torch.cat([source.ids, prefix, target.ids[:, :-1]], dim=1)
    real = torch.cat([source.mask, torch.ones_like(prefix, dtype=torch.bool), target.mask[:, 1:]], dim=1)
    ids = ids.gather(1, (~real).argsort(dim=1, stable=True))[:, : int(real.sum(dim=1).max())]
    starts = torch.arange(len(ids), device=ids.device) * ids.shape[1] + source.lengths + prefix.shape[1] - 1
    return Packed(ids, (starts[:, None] + torch.arange(target.ids.shape[1], device=ids.device))[target.mask])


class _CachedSteps:
    """The sources are padded on the left, and read with the prefix."""

    def __init__(self, backbone: Causal, ids: Tensor, mask: Tensor) -> None:
        order = mask.argsort(dim=1, stable=True)
        self.backbone, self.cache = backbone, decoding_cache(backbone.model.config, order.device)
        self.unread, self.mask = (part.gather(1, order).long() for part in (ids, mask))

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        self.mask = torch.cat([self.mask, torch.ones_like(ids)], dim=1)
        if self.unread.shape[1]:
            ids, self.unread = torch.cat([self.unread, ids], dim=1), self.unread[:, :0]
        states = self.backbone.states(ids, self.mask, self.cache)[:, -1]
        return self.backbone.logits(states), states

    def select(self, rows: Tensor, same_sources: bool) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]
