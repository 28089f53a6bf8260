"""The backbone for the causal language models of `transformers`.

The model reads one sequence: the source (the encoded context), the prefix (the reply's forced first tokens)
and the target (the reply).
"""

import inspect
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DynamicCache

from datamodules.batch import Batch, Direction, Padded, SharedPrefixInput
from datamodules.batching import PassCosts, holders, tight_groups
from datamodules.settings import Limits
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Shape, StockBackbone, TokenStates, cache_argument
from lightning_modules.backbones.checks import agree, stock_logits, trying_out
from lightning_modules.backbones.context_cache import ContextCache, fill_rows, row_of
from lightning_modules.backbones.joined_pairs import JoinedPairs, attention_span
from lightning_modules.backbones.roomy_cache import decoding_cache, has_attention, keeps_every_position
from lightning_modules.inference.decoding import Steps
from retort_core.devices import in_float32, to_device
from retort_core.errors import UserError

# The names that different configs use for dropout, attention dropout and activation dropout.
_DROPOUTS = (
    ("dropout", "resid_pdrop", "embd_pdrop", "hidden_dropout", "resid_dropout", "embed_dropout"),
    ("attention_dropout", "attn_pdrop"),
    ("activation_dropout",),
)
# The names that different models use for a layer's feed-forward block.
_FEED_FORWARDS = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp", "fc1")


class Causal(StockBackbone):
    """A backbone that wraps a causal language model.

    A subclass may override `states` and `logits`. Both training and decoding call them.

    Args:
        model: A model of `AutoModelForCausalLM`.
        tokenizer: The run's tokenizer.
    """

    auto_class = AutoModelForCausalLM
    context_cache: ContextCache | None = None  # if set, decoding skips the tokens that it has read before

    def __init__(self, model: Any, tokenizer: DialogueTokenizer) -> None:
        super().__init__(model, tokenizer)
        self._arguments = set(inspect.signature(self._body.forward).parameters)
        self._cache_argument = cache_argument(self._body)

    @property
    def _body(self) -> Any:
        """The model without its output layer. This is `.model` in Llama 4, and usually `.base_model`."""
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
            # `gelu_pytorch_tanh` computes the same function as `gelu_new`, in one fused operator.
            changes["activation_function"] = "gelu_pytorch_tanh"
        return changes

    def check(self) -> None:
        problem = f"Retort cannot use a {self.model.config.model_type} model:"
        if self._cache_argument not in self._arguments:
            raise UserError(f"{problem} it has no cache of keys and values, which decoding needs.")
        ids = torch.randint(
            min(len(self.tokenizer), 1000), (2, 8), generator=torch.Generator().manual_seed(0)
        )
        with trying_out(self.model, problem):
            expected = stock_logits(self.model, ids)
            if not agree(stock_logits(self.model, ids[:, :4]), expected[:, :4]):
                raise UserError(f"{problem} it reads ahead to later tokens, so it is not a causal model.")
            if not agree(self.logits(self.states(ids, torch.ones_like(ids))), expected):
                raise UserError(
                    f"{problem} its logits differ from its output layer applied to its final states."
                )
            if not self._cached_decoding_agrees(ids):
                raise UserError(
                    f"{problem} in a padded batch, its cached steps give different logits from a full "
                    "forward pass."
                )

    def _cached_decoding_agrees(self, ids: Tensor) -> bool:
        """Check that cached decoding gives the same logits as a full forward pass.

        The test sources differ in length, and one is a prefix of another. The steps repeat, reorder and drop
        rows, as beam search does.
        """
        sequences = [ids[0, :6], ids[1, :2], ids[0, :3]]
        steps = _CachedSteps(self, Padded.of([row.numpy() for row in sequences], 0), "final")
        for step, rows in enumerate([[0, 1, 2], [0, 1, 1, 2], [3, 0, 1], [2, 0]]):
            new_ids = ids[step % 2, -len(rows) :, None]
            sequences = [torch.cat([sequences[row], token]) for row, token in zip(rows, new_ids, strict=True)]
            if step:
                steps.select(torch.tensor(rows), same_sources=False)
            padded = pad_sequence(sequences, batch_first=True)
            states = self.states(padded, torch.ones_like(padded))[
                range(len(rows)), [len(row) - 1 for row in sequences]
            ]
            if not agree(steps.read(new_ids)[0], self.logits(states)):
                return False
        return True

    def pass_costs(self, device: torch.device) -> PassCosts:
        return PassCosts(enough_tokens=1024) if device.type == "cpu" else super().pass_costs(device)

    def states(self, ids: Tensor, mask: Tensor, cache: Any = None) -> Tensor:
        """Run the model without its output layer.

        Args:
            ids: (rows, length).
            mask: 1 at real tokens and 0 at padding. The mask also covers the cached positions.
            cache: The `transformers` cache during decoding, which this call extends. None in training.

        Returns:
            (rows, length of `ids`, width).
        """
        inputs = {"attention_mask": mask, self._cache_argument: cache, "use_cache": cache is not None}
        if cache is not None and "position_ids" in self._arguments:
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # A recurrent model expects a mask of the new inputs only.
        if cache is not None and not has_attention(cache):
            inputs["attention_mask"] = mask[:, -ids.shape[1] :]
        return self._body(input_ids=ids, **inputs).last_hidden_state

    def target_states(self, direction: Direction) -> Tensor:
        ids, target_positions = _packed(direction)
        # Right padding needs no mask, because attention is causal.
        return self.states(ids, torch.ones_like(ids)).flatten(0, 1)[target_positions]

    def pair_states(self, batch: Batch) -> Tensor:
        assert batch.rejected is not None
        if batch.pair_width > self._longest_joined_pair:
            return super().pair_states(batch)
        return self._joined_states(JoinedPairs.of(batch.forward, batch.rejected, batch.pair_width))

    def _joined_states(self, pairs: JoinedPairs) -> Tensor:
        mask = pairs.attention_mask(self.model.dtype)
        output = self._body(
            input_ids=pairs.ids, attention_mask=mask, position_ids=pairs.positions, use_cache=False
        )
        return output.last_hidden_state.flatten(0, 1)[pairs.places]

    @property
    def pair_memory_factor(self) -> float:
        limits = self.layout.limits or Limits()
        always_joins = limits.source + 2 * limits.utterance <= self._longest_joined_pair
        return 1 if always_joins else super().pair_memory_factor

    @cached_property
    def _longest_joined_pair(self) -> float:
        """The most tokens of a context and its two replies that the model can read as one sequence.

        It is 0 for a model that would ignore the position ids or the mask of `JoinedPairs`, as models with
        ALiBi, recurrence or convolutions do. It is also 0 for a subclass that changes the states.
        """
        is_stock = type(self).states is Causal.states and type(self).target_states is Causal.target_states
        if is_stock and "position_ids" in self._arguments:
            # A model may also refuse the mask, with an error of any kind.
            with suppress(UserError), trying_out(self.model, ""), in_float32(self.model.device):
                if self._joined_states_agree():
                    return attention_span(self.model.config)
        return 0

    def _joined_states_agree(self) -> bool:
        """Check that a joined pair gets the same states as two separate sequences."""
        ids = np.random.default_rng(0).integers(min(len(self.tokenizer), 1000), size=12)
        source, prefix, *replies = (Padded.of([part], 0) for part in np.split(ids, [2, 3, 9]))
        chosen, rejected = move_data_to_device(
            [Direction(source, source.mask, prefix.ids, reply, 1) for reply in replies], self.model.device
        )
        expected = torch.cat([self.target_states(chosen), self.target_states(rejected)])
        joined = self._joined_states(JoinedPairs.of(chosen, rejected, len(ids) - len(replies)))
        return bool((joined - expected).abs().max() <= 1e-4 * expected.abs().max())

    def token_states(self, direction: Direction, key_layer: str) -> TokenStates:
        with self.recording_keys(key_layer) as recorded:
            final = self.target_states(direction)
        keys = recorded[0].flatten(0, -2)[_packed(direction).places] if recorded else final
        return TokenStates(keys, final, direction.target.tokens)

    def last_feed_forward(self) -> nn.Module | None:
        depth = self.model.config.num_hidden_layers
        stacks = (
            module
            for module in self._body.modules()
            if isinstance(module, nn.ModuleList) and len(module) == depth
        )
        blocks = (getattr(stack[-1], name, None) for stack in stacks for name in _FEED_FORWARDS)
        return next((block for block in blocks if isinstance(block, nn.Module)), None)

    def logits(self, states: Tensor) -> Tensor:
        config, logits = self.model.config, self.model.get_output_embeddings()(states).float()
        if (scale := (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)) != 1:
            logits = logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * (logits / cap).tanh() if cap else logits

    def start(self, direction: Direction, key_layer: str) -> Steps:
        return _CachedSteps(self, direction.source, key_layer)


def _sequences(padded: Padded) -> list[np.ndarray]:
    ids, mask = torch.stack([padded.ids, padded.mask]).cpu().numpy()
    return [row[real > 0] for row, real in zip(ids, mask, strict=True)]


def _packed(direction: Direction) -> SharedPrefixInput:
    """Join each row's source, prefix and target. If one row starts with another, they share a sequence."""
    packed = direction.packed
    if packed is None:
        sources, targets = _sequences(direction.source), _sequences(direction.target)
        parts = zip(sources, direction.prefix.cpu().numpy(), targets, strict=True)
        sequences = [np.concatenate([source, prefix, target[:-1]]) for source, prefix, target in parts]
        sequence_of_row = np.unique(holders(sequences), return_inverse=True)[1]
        packed = SharedPrefixInput.of(sequences, list(map(len, targets)), sequence_of_row, 0)
    return SharedPrefixInput(*(to_device(part, direction.prefix.device) for part in packed))


class _CacheIsFull(Exception):
    """Ends a forward pass whose only purpose was to fill the cache."""


def _filled_cache(backbone: Causal, ids: Tensor) -> DynamicCache:
    """Return the keys and values of `ids`. The last feed-forward block affects neither, so it is skipped."""
    cache: Any = DynamicCache(config=backbone.model.config)

    def stop_if_full(*_: Any) -> None:
        if cache.layers[-1].get_seq_length() == ids.shape[1]:
            raise _CacheIsFull

    with ExitStack() as hooks, suppress(_CacheIsFull):
        if (block := backbone.last_feed_forward()) is not None:
            hooks.enter_context(block.register_forward_pre_hook(stop_if_full))
        backbone.states(ids, torch.ones_like(ids), cache)
    return cache


class _CachedSteps:
    """Incremental decoding with a key-value cache. The sources are padded on the left."""

    def __init__(self, backbone: Causal, source: Padded, key_layer: str) -> None:
        order = source.mask.argsort(dim=1, stable=True)
        self.backbone, self.key_layer = backbone, key_layer
        self.cache = decoding_cache(backbone.model.config, order.device)
        self.uncached_ids, self.mask = (part.gather(1, order).long() for part in (source.ids, source.mask))
        self.ids = self.uncached_ids  # all of each row's tokens so far, like `mask`
        self.context_cache: ContextCache | None = None  # where finished rows are to be stored
        # Prefilling copies keys between rows. Without position ids, keys may depend on a row's left padding.
        if order.numel() and keeps_every_position(self.cache) and "position_ids" in backbone._arguments:
            if backbone.context_cache is None:
                self._prefill(_sequences(source))
            else:
                self._prefill_from(backbone.context_cache, _sequences(source))

    def _prefill(self, sources: list[np.ndarray]) -> None:
        """Fill the cache with the sources' keys and values.

        A source that is the start of a longer source copies that source's keys and values. The other sources
        are read in groups of similar length, since a server's batch may hold contexts of any length.
        """
        device, holder_of_row = self.mask.device, holders(sources)
        lengths = np.array([[len(source)] for source in sources])
        groups = tight_groups(np.unique(holder_of_row), lengths, self.backbone.pass_costs(device).extra_pass)
        caches: list[Any] = []
        for group in groups:
            ids = to_device(Padded.of([sources[row] for row in group], 0).ids, device)
            caches.append(_filled_cache(self.backbone, ids))
            if caches[-1].get_seq_length() != ids.shape[1]:  # a subclass's `states` has added positions
                return
        reading_order = np.concatenate(groups).tolist()
        rows = to_device(torch.tensor([[reading_order.index(holder)] for holder in holder_of_row]), device)
        positions = (self.mask.cumsum(dim=1) - 1).clamp(min=0)

        def gather_rows(group_states: list[Tensor]) -> Tensor:
            """Gather each row's keys or values from the right-padded groups, with padding on the left."""
            length = positions.shape[1]
            states = torch.cat([pad(part, (0, 0, 0, length - part.shape[2])) for part in group_states])
            return states[rows, :, positions].transpose(1, 2)

        for layer, *group_layers in zip(self.cache.layers, *(cache.layers for cache in caches), strict=True):
            if group_layers[0].is_initialized:
                layer.update(
                    gather_rows([group_layer.keys for group_layer in group_layers]),
                    gather_rows([group_layer.values for group_layer in group_layers]),
                )
            for group_layer in group_layers:
                group_layer.keys = group_layer.values = None
        self.uncached_ids = self.uncached_ids[:, :0]

    def _prefill_from(self, context_cache: ContextCache, sources: list[np.ndarray]) -> None:
        """Fill the cache with keys and values from earlier calls, as far as they cover the sources."""
        known, states = zip(
            *(context_cache.longest_prefix(source.tolist()) for source in sources), strict=True
        )
        device, lengths, rows = self.mask.device, np.array(list(map(len, sources))), list(states)
        missing = lengths - known
        # The first step reads the last `tail` tokens of every row. A row that is missing more than those is
        # read whole beforehand. Choose the `tail` with which the fewest tokens are read.
        tail = min(np.union1d(missing, 0), key=lambda size: size * len(rows) + lengths[missing > size].sum())
        to_read, pass_cost = np.flatnonzero(missing > tail), self.backbone.pass_costs(device).extra_pass
        for group in tight_groups(to_read, lengths[:, None], pass_cost) if len(to_read) else ():
            ids = to_device(Padded.of([sources[row] for row in group], 0).ids, device)
            cache = _filled_cache(self.backbone, ids)
            if cache.get_seq_length() != ids.shape[1]:  # a subclass's `states` has added positions
                return
            for place, row in enumerate(group):
                rows[row] = row_of(cache, place)
        width = self.mask.shape[1] - int(tail)
        fill_rows(self.cache, rows, (lengths - tail).clip(min=0), width)
        self.uncached_ids, self.context_cache = self.uncached_ids[:, width:], context_cache

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        self.ids = torch.cat([self.ids, ids], dim=1)
        self.mask = torch.cat([self.mask, torch.ones_like(ids)], dim=1)
        if self.uncached_ids.shape[1]:
            ids, self.uncached_ids = torch.cat([self.uncached_ids, ids], dim=1), self.uncached_ids[:, :0]
        with self.backbone.recording_keys(self.key_layer) as recorded:
            states = self.backbone.states(ids, self.mask, self.cache)[:, -1]
        keys = recorded[0].reshape(*ids.shape, -1)[:, -1] if recorded else states
        return self.backbone.logits(states), keys

    def select(self, rows: Tensor, same_sources: bool) -> None:
        if self.context_cache is not None:
            self._store_finished_rows(self.context_cache, rows.tolist())
        self.cache.reorder_cache(rows)
        self.ids, self.mask = self.ids[rows], self.mask[rows]

    def _store_finished_rows(self, context_cache: ContextCache, continuing: list[int]) -> None:
        """Store the rows that end here. If rows branch into beams or samples, store them all and stop."""
        is_branching = len(set(continuing)) < len(continuing)
        for row, padding in enumerate((self.mask == 0).sum(dim=1).tolist()):
            if is_branching or row not in continuing:
                context_cache.store(self.ids[row, padding:].tolist(), row_of(self.cache, row, padding))
        if is_branching:  # most branches are discarded, so their tokens are not worth the memory
            self.context_cache = None
