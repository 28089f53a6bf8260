"""Greedy, beam and sampled decoding. A finished reply leaves the decoder and the search at once."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from datamodules.batch import Padded
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.settings import DecodeSettings

# From the model's logits (rows, vocabulary) and kNN keys (rows, width) to the logits to decode from.
Mixer = Callable[[Tensor, Tensor], Tensor]


def _encoded(backbone: Backbone, source: Padded) -> Tensor:
    """The decoder gains from many rows at once; on a CPU the encoder's activations only outgrow the cache."""
    enough = backbone.pass_costs(source.ids.device).enough_tokens
    rows = len(source.ids) if enough is None else max(1, enough // source.ids.shape[1])
    parts = zip(source.ids.split(rows), source.mask.split(rows), strict=True)
    return torch.cat([backbone.encode(Padded(ids, mask)) for ids, mask in parts])


class _Hypotheses:
    """The unfinished rows, with all that the decoder remembers of them."""

    def __init__(self, backbone: Backbone, source: Padded, prefix: Tensor) -> None:
        self.backbone, self.ids = backbone, prefix
        self.memory, self.mask = _encoded(backbone, source), source.mask
        self.cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._unseen = prefix

    def next_logits(self) -> Tensor:
        with ExitStack() as hooks:
            if self._unseen is self.ids:  # only the first step projects the memory
                real = torch.ones_like(self.ids, dtype=torch.bool)
                hooks.enter_context(self.backbone.unpadded(self.backbone.decoder, real, self.mask))
            states = self.backbone.decode(self._unseen, self.memory, self.mask, self.cache)
        return self.backbone.logits(states[:, -1])

    def extend(self, tokens: Tensor, parents: Tensor | None = None, *, same_sources: bool = False) -> None:
        """Row i becomes row `parents[i]` followed by `tokens[i]`."""
        if parents is not None:
            self.ids = self.ids[parents]
            self.cache.self_attention_cache.reorder_cache(parents)
            if not same_sources:
                self.cache.cross_attention_cache.reorder_cache(parents)
                self.memory, self.mask = self.memory[parents], self.mask[parents]
        self._unseen = tokens[:, None]
        self.ids = torch.cat([self.ids, self._unseen], dim=1)


@torch.no_grad()
def generate(
    backbone: Backbone,
    source: Padded,
    prefix: Tensor,
    settings: DecodeSettings,
    mixer: Mixer | None = None,
    key_layer: str = "final",
    seed: int = 0,
) -> list[list[int]]:
    """Each row's reply, without its prefix and EOS. The model's own generation config plays no part."""
    hypotheses = _Hypotheses(backbone, source, prefix)
    rules = _rules(settings, prefix, backbone.layout.eos)
    with ExitStack() as hooks:
        keys = hooks.enter_context(backbone.recording_keys(key_layer)) if mixer else []

        def next_scores() -> Tensor:
            logits = hypotheses.next_logits()
            # Mixing comes before the rules, or a neighbour would bring a banned token back.
            logits = mixer(logits, keys[0][:, -1]) if mixer else logits
            return rules(hypotheses.ids, logits.log_softmax(dim=1) if settings.beams > 1 else logits)

        if settings.beams > 1:
            replies = _beam_search(hypotheses, next_scores, settings)
        else:
            replies = _one_path(hypotheses, next_scores, settings, seed)
    eos = backbone.layout.eos
    return [[token for token in reply[prefix.shape[1] :] if token != eos] for reply in replies]


def _rules(settings: DecodeSettings, prefix: Tensor, eos: int) -> Callable[..., Tensor]:
    rules = LogitsProcessorList()
    if settings.no_repeat_ngram:
        rules.append(NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram))
    if settings.min_tokens:
        rules.append(MinLengthLogitsProcessor(prefix.shape[1] + settings.min_tokens, eos, str(prefix.device)))
    if settings.temperature is not None:
        rules.append(TemperatureLogitsWarper(float(settings.temperature)))
    if settings.top_k is not None:
        rules.append(TopKLogitsWarper(settings.top_k))
    if settings.top_p is not None:
        rules.append(TopPLogitsWarper(settings.top_p))
    return rules


def _one_path(
    hypotheses: _Hypotheses, next_scores: Callable[[], Tensor], settings: DecodeSettings, seed: int
) -> list[list[int]]:
    device = hypotheses.ids.device
    generator = torch.Generator(device).manual_seed(seed)
    examples = torch.arange(len(hypotheses.ids), device=device)
    replies: dict[int, list[int]] = {}
    for _ in range(settings.max_tokens):
        scores = next_scores()
        if settings.samples:
            tokens = torch.multinomial(scores.softmax(dim=1), 1, generator=generator)[:, 0]
        else:
            tokens = scores.argmax(dim=1)
        ended = tokens == hypotheses.backbone.layout.eos
        if not ended.any():
            hypotheses.extend(tokens)
            continue
        replies.update(zip(examples[ended].tolist(), hypotheses.ids[ended].tolist(), strict=True))
        going_on = (~ended).nonzero()[:, 0]
        examples = examples[going_on]
        hypotheses.extend(tokens[going_on], going_on)
        if not len(examples):
            break
    replies.update(zip(examples.tolist(), hypotheses.ids.tolist(), strict=True))
    return [replies[example] for example in range(len(replies))]


def _beam_search(
    hypotheses: _Hypotheses, next_scores: Callable[[], Tensor], settings: DecodeSettings
) -> list[list[int]]:
    """An example ends once it has `beams` finished replies that its best open one does not outscore."""
    beams, device = settings.beams, hypotheses.ids.device
    examples = torch.arange(len(hypotheses.ids), device=device)
    replies: list[list[int]] = [[] for _ in examples]
    finished = torch.full((len(examples), beams), -torch.inf, device=device)  # scores, best first
    totals = torch.zeros(len(examples), 1, device=device)  # the first step needs only one row per example
    for length in range(1, settings.max_tokens + 1):
        scores = next_scores()
        # Twice as many as there are beams, so that enough remain after those that end here.
        per_row = scores.topk(min(2 * beams, scores.shape[1]))
        candidates = (totals.reshape(-1, 1) + per_row.values).view(len(examples), -1)
        best = candidates.topk(min(2 * beams, candidates.shape[1]))
        tokens = per_row.indices.view(len(examples), -1).gather(1, best.indices)
        first_rows = torch.arange(len(examples), device=device)[:, None] * totals.shape[1]
        parents = first_rows + best.indices // per_row.indices.shape[1]
        ends = (tokens == hypotheses.backbone.layout.eos) | (length == settings.max_tokens)

        penalty = length**settings.length_penalty
        ending = (best.values / penalty).masked_fill(~ends, -torch.inf)[:, :beams]
        leading = ending.max(dim=1)
        better = (leading.values > finished[:, 0]).nonzero()[:, 0]
        place = (better, leading.indices[better])
        sequences = torch.cat([hypotheses.ids[parents[place]], tokens[place][:, None]], dim=1)
        for example, sequence in zip(examples[better].tolist(), sequences.tolist(), strict=True):
            replies[example] = sequence
        finished = torch.cat([finished, ending], dim=1).topk(beams).values

        kept = best.values.masked_fill(ends, -torch.inf).topk(min(beams, ends.shape[1]))
        going_on = kept.values[:, 0] / penalty > finished[:, -1]
        if not going_on.any():
            break
        hypotheses.extend(
            tokens.gather(1, kept.indices)[going_on].flatten(),
            parents.gather(1, kept.indices)[going_on].flatten(),
            same_sources=kept.values.shape == totals.shape and bool(going_on.all()),
        )
        examples, finished, totals = examples[going_on], finished[going_on], kept.values[going_on]
    return replies
