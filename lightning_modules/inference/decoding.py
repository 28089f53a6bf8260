"""Greedy, beam and sampled decoding. A finished reply leaves the decoder and the search at once."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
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
from lightning_modules.settings import DecodeSettings

# From the model's logits (rows, vocabulary) and kNN keys (rows, width) to the logits to decode from.
Mixer = Callable[[Tensor, Tensor], Tensor]


class Steps(Protocol):
    """A decoder that has read its sources, and remembers each row's tokens so far."""

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """After the new `ids` (rows, length): the next token's logits, and its kNN keys (rows, width)."""

    def select(self, rows: Tensor, same_sources: bool) -> None:
        """Row i becomes a copy of row `rows[i]`. With `same_sources`, each keeps the source that it had."""


class _OpenRows:
    """The unfinished replies."""

    def __init__(
        self, steps: Steps, prefix: Tensor, eos: int, settings: DecodeSettings, mixer: Mixer | None
    ) -> None:
        self.steps, self.eos, self.mixer = steps, eos, mixer
        self.ids = self._unread = prefix
        self._prefix_length = prefix.shape[1]
        self._rules = _rules(settings, prefix, eos)

    def next_logits(self) -> Tensor:
        logits, keys = self.steps.read(self._unread)
        return self.mixer(logits, keys) if self.mixer else logits

    def ruled(self, scores: Tensor) -> Tensor:
        """The rules come after mixing, or a neighbour would bring a banned token back."""
        return self._rules(self.ids, scores)

    def extend(self, tokens: Tensor, parents: Tensor | None = None, *, same_sources: bool = False) -> None:
        """Row i becomes row `parents[i]` followed by `tokens[i]`."""
        if parents is not None:
            self.ids = self.ids[parents]
            self.steps.select(parents, same_sources)
        self._unread = tokens[:, None]
        self.ids = torch.cat([self.ids, self._unread], dim=1)

    def hypotheses(self, ids: Tensor, totals: Tensor) -> list[Hypothesis]:
        replies = (
            [token for token in row if token != self.eos] for row in ids[:, self._prefix_length :].tolist()
        )
        return list(map(Hypothesis, replies, totals.tolist()))


@torch.no_grad()
def generate(
    steps: Steps, prefix: Tensor, eos: int, settings: DecodeSettings, n: int = 1, mixer: Mixer | None = None
) -> list[list[Hypothesis]]:
    """For each row, `n` samples if the settings sample, and else the best `n` of at least `n` beams."""
    rows = _OpenRows(steps, prefix, eos, settings, mixer)
    if settings.samples or max(settings.beams, n) == 1:
        return _single_paths(rows, settings, n)
    return _beam_search(rows, settings, n)


def _rules(settings: DecodeSettings, prefix: Tensor, eos: int) -> Callable[..., Tensor]:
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


def _single_paths(rows: _OpenRows, settings: DecodeSettings, n: int) -> list[list[Hypothesis]]:
    examples = torch.arange(len(rows.ids), device=rows.ids.device)
    replies: list[list[Hypothesis]] = [[] for _ in examples]
    totals = torch.zeros(len(examples), 1, device=examples.device)

    def finish(examples: Tensor, ids: Tensor, totals: Tensor) -> None:
        for example, reply in zip(examples.tolist(), rows.hypotheses(ids, totals[:, 0]), strict=True):
            replies[example].append(reply)

    for length in range(settings.max_tokens):
        logits = rows.next_logits()
        scores, draws = rows.ruled(logits), n if length == 0 else 1  # so that each context is read only once
        # A single sample keeps the random numbers of `transformers`' own `generate`. Several take shortcuts.
        if n > 1 and settings.top_k is not None:
            best = scores.topk(min(settings.top_k, scores.shape[1]))
            tokens = best.indices.gather(
                1, torch.multinomial(best.values.softmax(dim=1), draws, replacement=True)
            )
        elif settings.samples:
            tokens = torch.multinomial(scores.softmax(dim=1), draws, replacement=draws > 1)
        else:
            tokens = scores.argmax(dim=1, keepdim=True)
        totals = (totals + logits.log_softmax(dim=1).gather(1, tokens)).view(-1, 1)
        tokens = tokens.flatten()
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
        rows.extend(tokens[going_on], parents)
        if not len(examples):
            break
    finish(examples, rows.ids, totals)
    return [sorted(own, key=lambda reply: -reply.log_probability) for own in replies]


def _with_fewest_moves(going_on: Tensor, stopping: Tensor) -> Tensor:
    """The last rows fill the gaps, and the others keep their places in the cache."""
    rows = torch.arange(len(going_on), device=going_on.device)
    rows[stopping[stopping < len(rows)]] = going_on[going_on >= len(rows)]
    return rows


def _beam_search(rows: _OpenRows, settings: DecodeSettings, n: int) -> list[list[Hypothesis]]:
    """An example ends once it has `beams` finished replies that its best open one does not outscore."""
    beams, device = max(settings.beams, n), rows.ids.device
    examples = torch.arange(len(rows.ids), device=device)
    replies: list[list[tuple[float, Hypothesis]]] = [[] for _ in examples]
    finished = torch.full((len(examples), beams), -torch.inf, device=device)  # scores, best first
    totals = torch.zeros(len(examples), 1, device=device)  # the first step needs only one row per example
    for length in range(1, settings.max_tokens + 1):
        scores = rows.ruled(rows.next_logits().log_softmax(dim=1))
        # Twice as many as there are beams, so that enough remain after those that end here.
        per_row = scores.topk(min(2 * beams, scores.shape[1]))
        candidates = (totals.reshape(-1, 1) + per_row.values).view(len(examples), -1)
        best = candidates.topk(min(2 * beams, candidates.shape[1]))
        tokens = per_row.indices.view(len(examples), -1).gather(1, best.indices)
        first_rows = torch.arange(len(examples), device=device)[:, None] * totals.shape[1]
        parents = first_rows + best.indices // per_row.indices.shape[1]
        ends = (tokens == rows.eos) | (length == settings.max_tokens)

        penalty = length**settings.length_penalty
        ending = (best.values / penalty).masked_fill(~ends, -torch.inf)[:, :beams]
        place = (ending > finished[:, n - 1, None]).nonzero(as_tuple=True)
        sequences = torch.cat([rows.ids[parents[place]], tokens[place][:, None]], dim=1)
        found = rows.hypotheses(sequences, best.values[place])
        for example, reply in zip(examples[place[0]].tolist(), found, strict=True):
            replies[example].append((reply.log_probability / penalty, reply))
        finished = torch.cat([finished, ending], dim=1).topk(beams).values

        kept = best.values.masked_fill(ends, -torch.inf).topk(min(beams, ends.shape[1]))
        going_on = kept.values[:, 0] / penalty > finished[:, -1]
        if not going_on.any():
            break
        rows.extend(
            tokens.gather(1, kept.indices)[going_on].flatten(),
            parents.gather(1, kept.indices)[going_on].flatten(),
            same_sources=kept.values.shape == totals.shape and bool(going_on.all()),
        )
        examples, finished, totals = examples[going_on], finished[going_on], kept.values[going_on]
    return [[reply for _, reply in sorted(own, key=lambda pair: -pair[0])[:n]] for own in replies]
