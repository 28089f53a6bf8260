"""Greedy, beam and sampled decoding. A finished reply leaves the decoder and the search at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lightning_modules.inference.generator import Hypothesis
from lightning_modules.inference.seeding import given_or_drawn
from lightning_modules.settings import DecodeSettings
from retort_core.devices import to_device

# From the model's logits (rows, vocabulary) and kNN keys (rows, width) to the logits to decode from.
MixStep = Callable[[Tensor, Tensor], Tensor]


class Steps(Protocol):
    """A decoder that has read its sources, and remembers each row's tokens so far."""

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Takes each row's new tokens.

        Args:
            ids: (rows, length).

        Returns:
            The next token's logits (rows, vocabulary), and its kNN keys (rows, width).
        """

    def select(self, rows: Tensor, same_sources: bool) -> None:
        """Keeps, repeats and reorders rows.

        Args:
            rows: Row i becomes a copy of row `rows[i]`.
            same_sources: True if each row keeps the source that it had.
        """


@runtime_checkable
class BeamSteps(Steps, Protocol):
    """Steps that gain from knowing which rows have the same source."""

    def select_beams(self, rows: Tensor, same_sources: bool) -> None:
        """Do what `select` does, for `rows` (sources, beams)."""


class _OpenRows:
    """The unfinished replies. Their ids are on the host, where the search keeps its books."""

    def __init__(
        self, steps: Steps, prefix: Tensor, eos: int, settings: DecodeSettings, mixer: MixStep | None
    ) -> None:
        self.steps, self.eos, self.mixer, self.device = steps, eos, mixer, prefix.device
        self.ids, self._unread = prefix.cpu(), prefix
        self._prefix_length = prefix.shape[1]
        self._rules = _rules(settings, prefix, eos)
        self._select_beams = steps.select_beams if isinstance(steps, BeamSteps) else None

    def next_logits(self) -> Tensor:
        logits, keys = self.steps.read(self._unread)
        return self.mixer(logits, keys) if self.mixer else logits

    def ruled(self, scores: Tensor) -> Tensor:
        """The rules come after mixing, or a neighbour would bring a banned token back."""
        return self._rules(to_device(self.ids, self.device), scores) if self._rules else scores

    def extend(self, tokens: Tensor, parents: Tensor | None = None, *, same_sources: bool = False) -> None:
        """Row i becomes row `parents[i]` followed by `tokens[i]`. Beams come as (sources, beams)."""
        if parents is not None:
            self.ids = self.ids[parents.flatten()]
            if parents.ndim == 2 and self._select_beams:
                self._select_beams(to_device(parents, self.device), same_sources)
            else:
                self.steps.select(to_device(parents.flatten(), self.device), same_sources)
        self.ids = torch.cat([self.ids, tokens.reshape(-1, 1)], dim=1)
        self._unread = to_device(tokens.reshape(-1, 1), self.device)

    def hypotheses(self, ids: Tensor, totals: Tensor) -> list[Hypothesis]:
        replies = (
            [token for token in row if token != self.eos] for row in ids[:, self._prefix_length :].tolist()
        )
        return list(map(Hypothesis, replies, totals.tolist()))


def _on_host(ids: Tensor, *scores: Tensor) -> tuple[Tensor, ...]:
    """Copy ids and their scores to the host with one wait. float32 holds every id below 16 million."""
    copied = torch.stack([part.float() for part in (ids, *scores)]).cpu()
    return copied[0].long(), *copied[1:]


@torch.no_grad()
def generate(
    steps: Steps,
    prefix: Tensor,
    eos: int,
    settings: DecodeSettings,
    n: int = 1,
    mixer: MixStep | None = None,
    seeds: np.ndarray | None = None,
) -> list[list[Hypothesis]]:
    """Give each row `n` samples if the settings sample, and else the best `n` of at least `n` beams.

    A row's samples follow from its one of `seeds`. Without those, they follow from torch's random numbers.
    """
    rows = _OpenRows(steps, prefix, eos, settings, mixer)
    if settings.samples:
        seeds = given_or_drawn(seeds, len(prefix))
        randoms = [path for seed in seeds for path in np.random.default_rng(seed).spawn(n)]
        return _single_paths(rows, settings, n, randoms)
    if max(settings.beams, n) == 1:
        return _single_paths(rows, settings, n)
    return _beam_search(rows, settings, n)


def _rules(settings: DecodeSettings, prefix: Tensor, eos: int) -> Any:
    rules = LogitsProcessorList()
    if settings.repetition_penalty != 1:
        # It spares the prefix, which may hold the token that ends a reply.
        rules.append(RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty), prefix.shape[1]))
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


def _sample(scores: Tensor, randoms: Sequence[np.random.Generator]) -> Tensor:
    """(rows, draws): tokens from the softmax of `scores`, each by a generator of its own.

    By the Gumbel-max trick, which a rounding error seldom tips. It picks a block of the vocabulary and then
    a token in it, so that the host need make little noise.
    """
    rows, size = scores.shape
    side = math.isqrt(size - 1) + 1
    blocks = pad(scores.float(), (0, side**2 - size), value=-math.inf).view(rows, side, side)
    on_host = torch.from_numpy(np.stack([random.gumbel(size=(2, side)) for random in randoms])).float()
    for_block, for_token = to_device(on_host, scores.device).view(rows, -1, 2, side).unbind(dim=2)
    block = (blocks.logsumexp(dim=2)[:, None] + for_block).argmax(dim=2)
    within = blocks.gather(1, block[:, :, None].expand(-1, -1, side))
    return block * side + (within + for_token).argmax(dim=2)


def _single_paths(
    rows: _OpenRows, settings: DecodeSettings, n: int, randoms: Sequence[np.random.Generator] = ()
) -> list[list[Hypothesis]]:
    """Greedy, unless each of the `n` paths of each row has one of `randoms`."""
    examples = torch.arange(len(rows.ids))
    replies: list[list[Hypothesis]] = [[] for _ in examples]
    totals = torch.zeros(len(examples), 1)

    def finish(examples: Tensor, ids: Tensor, totals: Tensor) -> None:
        for example, reply in zip(examples.tolist(), rows.hypotheses(ids, totals[:, 0]), strict=True):
            replies[example].append(reply)

    for length in range(settings.reply_limit()):
        logits = rows.next_logits()
        scores, draws = rows.ruled(logits), n if length == 0 else 1  # so that each context is read only once
        tokens = _sample(scores, randoms) if randoms else scores.argmax(dim=1, keepdim=True)
        tokens, gains = _on_host(tokens, logits.log_softmax(dim=1).gather(1, tokens))
        totals, tokens = (totals + gains).view(-1, 1), tokens.flatten()
        ended = tokens == rows.eos
        if draws == 1 and not ended.any():
            rows.extend(tokens)
            continue
        stopping, going_on = ended.nonzero()[:, 0], (~ended).nonzero()[:, 0]
        finish(examples[stopping // draws], rows.ids[stopping // draws], totals[stopping])
        if n > 1 and draws == 1:
            going_on = _with_fewest_moves(going_on, stopping)
        parents = going_on // draws
        examples, totals = examples[parents], totals[going_on]
        randoms = randoms and [randoms[path] for path in going_on.tolist()]
        rows.extend(tokens[going_on], parents)
        if not len(examples):
            break
    finish(examples, rows.ids, totals)
    return [sorted(found, key=lambda reply: -reply.log_probability) for found in replies]


def _with_fewest_moves(going_on: Tensor, stopping: Tensor) -> Tensor:
    """The last rows fill the gaps, and the others keep their places in the cache."""
    rows = torch.arange(len(going_on))
    rows[stopping[stopping < len(rows)]] = going_on[going_on >= len(rows)]
    return rows


def _beam_search(rows: _OpenRows, settings: DecodeSettings, n: int) -> list[list[Hypothesis]]:
    """Search until an example has `beams` finished replies that its best open one does not outscore.

    Beams are ranked by `totals`, which include the repetition penalty. `log_probabilities` do not.
    """
    beams, examples = max(settings.beams, n), torch.arange(len(rows.ids))
    replies: list[list[tuple[float, Hypothesis]]] = [[] for _ in examples]
    finished = torch.full((len(examples), beams), -torch.inf)  # scores, best first
    totals = torch.zeros(len(examples), 1)  # the first step needs only one row per example
    log_probabilities = torch.zeros_like(totals)
    for length in range(1, settings.reply_limit() + 1):
        scores = rows.next_logits().log_softmax(dim=1)
        # Twice as many as there are beams, so that enough remain after those that end here.
        top = rows.ruled(scores).topk(min(2 * beams, scores.shape[1]))
        options, gains, plain_gains = _on_host(top.indices, top.values, scores.gather(1, top.indices))
        candidates = (totals.reshape(-1, 1) + gains).view(len(examples), -1)
        best = candidates.topk(min(2 * beams, candidates.shape[1]))
        tokens = options.view(len(examples), -1).gather(1, best.indices)
        extended = log_probabilities.reshape(-1, 1) + plain_gains
        log_probabilities = extended.view(len(examples), -1).gather(1, best.indices)
        first_rows = torch.arange(len(examples))[:, None] * totals.shape[1]
        parents = first_rows + best.indices // options.shape[1]
        ends = (tokens == rows.eos) | (length == settings.reply_limit())

        penalty = length**settings.length_penalty
        ending = (best.values / penalty).masked_fill(~ends, -torch.inf)[:, :beams]
        place = (ending > finished[:, n - 1, None]).nonzero(as_tuple=True)
        sequences = torch.cat([rows.ids[parents[place]], tokens[place][:, None]], dim=1)
        found = rows.hypotheses(sequences, log_probabilities[place])
        ranked = zip(examples[place[0]].tolist(), best.values[place].tolist(), found, strict=True)
        for example, total, reply in ranked:
            replies[example].append((total / penalty, reply))
        finished = torch.cat([finished, ending], dim=1).topk(beams).values

        kept = best.values.masked_fill(ends, -torch.inf).topk(min(beams, ends.shape[1]))
        going_on = kept.values[:, 0] / penalty > finished[:, -1]
        if not going_on.any():
            break
        rows.extend(
            tokens.gather(1, kept.indices)[going_on],
            parents.gather(1, kept.indices)[going_on],
            same_sources=kept.values.shape == totals.shape and bool(going_on.all()),
        )
        examples, finished, totals = examples[going_on], finished[going_on], kept.values[going_on]
        log_probabilities = log_probabilities.gather(1, kept.indices)[going_on]
    return [[reply for _, reply in sorted(found, key=lambda pair: -pair[0])[:n]] for found in replies]
