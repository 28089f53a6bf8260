"""Greedy decoding, beam search and sampling. A finished reply is removed from the batch immediately.

A source is an encoded context. A row is one partial reply, so several rows may share a source. The prefix is
the decoder's forced first tokens. A kNN key is the hidden state with which kNN-Chat retrieves neighbours for
the next token.
"""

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

from datamodules.batch import TokenListener
from lightning_modules.inference.generator import Hypothesis
from lightning_modules.inference.seeding import given_or_drawn
from lightning_modules.settings import DecodeSettings
from retort_core.devices import to_device

# Maps the model's logits (rows, vocabulary) and kNN keys (rows, width) to the logits to decode from.
MixStep = Callable[[Tensor, Tensor], Tensor]


class Steps(Protocol):
    """An incremental decoder, which has read its sources and caches each row's tokens so far."""

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Read each row's new tokens, and predict the next token.

        Args:
            ids: (rows, length).

        Returns:
            The next token's logits (rows, vocabulary), and its kNN keys (rows, width).
        """

    def select(self, rows: Tensor, same_sources: bool) -> None:
        """Keep, repeat and reorder rows.

        Args:
            rows: Row i becomes a copy of row `rows[i]`.
            same_sources: True if every row still has the same source as before.
        """


@runtime_checkable
class BeamSteps(Steps, Protocol):
    """An incremental decoder that is faster when it knows which rows share a source."""

    def select_beams(self, rows: Tensor, same_sources: bool) -> None:
        """Select rows as `select` does, with `rows` shaped (sources, beams)."""


class _ActiveRows:
    """The unfinished replies. Their ids stay on the CPU, where the search does its bookkeeping."""

    def __init__(
        self, steps: Steps, prefix: Tensor, eos: int, settings: DecodeSettings, mixer: MixStep | None
    ) -> None:
        self.steps, self.eos, self.mixer, self.device = steps, eos, mixer, prefix.device
        self.ids, self._unread = prefix.cpu(), prefix
        self._prefix_length = prefix.shape[1]
        self._processors = _logits_processors(settings, prefix, eos)
        self._select_beams = steps.select_beams if isinstance(steps, BeamSteps) else None

    def next_logits(self) -> Tensor:
        logits, keys = self.steps.read(self._unread)
        return self.mixer(logits, keys) if self.mixer else logits

    def processed(self, scores: Tensor) -> Tensor:
        """Apply the logits processors.

        They run after kNN mixing, so that a neighbour cannot bring back a banned token.
        """
        return self._processors(to_device(self.ids, self.device), scores) if self._processors else scores

    def extend(self, tokens: Tensor, parents: Tensor | None = None, *, same_sources: bool = False) -> None:
        """Make row i a copy of row `parents[i]` followed by `tokens[i]`.

        Beam search passes both tensors as (sources, beams).
        """
        if parents is not None:
            self.ids = self.ids[parents.flatten()]
            if parents.ndim == 2 and self._select_beams:
                self._select_beams(to_device(parents, self.device), same_sources)
            else:
                self.steps.select(to_device(parents.flatten(), self.device), same_sources)
        self.ids = torch.cat([self.ids, tokens.reshape(-1, 1)], dim=1)
        self._unread = to_device(tokens.reshape(-1, 1), self.device)

    def hypotheses(self, ids: Tensor, totals: Tensor) -> list[Hypothesis]:
        """Convert rows of ids and their total log-probabilities to hypotheses, without prefix or EOS."""
        replies = (
            [token for token in row if token != self.eos] for row in ids[:, self._prefix_length :].tolist()
        )
        return list(map(Hypothesis, replies, totals.tolist()))


def _on_host(ids: Tensor, *scores: Tensor) -> tuple[Tensor, ...]:
    """Copy ids and their scores to the CPU with a single device synchronisation.

    The ids travel as float32, which is exact below 16 million.
    """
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
    listeners: Sequence[TokenListener] = (),
) -> list[list[Hypothesis]]:
    """Return up to `n` hypotheses for each source, best first.

    If sampling is on, these are `n` samples. Otherwise they are the best `n` of a search with at least `n`
    beams. `seeds` has one seed per source, which determines its samples. If `seeds` is None, the seeds are
    drawn from torch's random state.

    `listeners` has one callback per source, which receives each token as it is chosen, and may end the reply
    early. Listeners require `n=1`. Beam search never calls them, since no token is final until it ends.
    """
    rows = _ActiveRows(steps, prefix, eos, settings, mixer)
    if settings.samples:
        seeds = given_or_drawn(seeds, len(prefix))
        rngs = [rng for seed in seeds for rng in np.random.default_rng(seed).spawn(n)]
        return _greedy_or_sample(rows, settings, n, rngs, listeners)
    if max(settings.beams, n) == 1:
        return _greedy_or_sample(rows, settings, n, (), listeners)
    return _beam_search(rows, settings, n)


def _logits_processors(settings: DecodeSettings, prefix: Tensor, eos: int) -> Any:
    processors = LogitsProcessorList()
    if settings.repetition_penalty != 1:
        # The penalty skips the prefix, which may contain EOS.
        processors.append(
            RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty), prefix.shape[1])
        )
    if settings.no_repeat_ngram:
        processors.append(NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram))
    if settings.min_tokens:
        processors.append(
            MinLengthLogitsProcessor(prefix.shape[1] + settings.min_tokens, eos, str(prefix.device))
        )
    if settings.temperature is not None:
        processors.append(TemperatureLogitsWarper(float(settings.temperature)))
    if settings.top_k is not None:
        processors.append(TopKLogitsWarper(settings.top_k))
    if settings.top_p is not None:
        processors.append(TopPLogitsWarper(settings.top_p))
    return processors


def _sample(scores: Tensor, rngs: Sequence[np.random.Generator]) -> Tensor:
    """Sample tokens (rows, draws) from the softmax of `scores`, with one random generator per draw.

    This uses the Gumbel-max trick, whose result is rarely changed by rounding errors. It samples a block of
    the vocabulary and then a token within that block. The CPU thus draws about 2 * sqrt(vocabulary) Gumbel
    values per sample, instead of one for every token.
    """
    rows, size = scores.shape
    block_size = math.isqrt(size - 1) + 1
    padded = pad(scores.float(), (0, block_size**2 - size), value=-math.inf)
    blocks = padded.view(rows, block_size, block_size)
    noise = torch.from_numpy(np.stack([rng.gumbel(size=(2, block_size)) for rng in rngs])).float()
    block_noise, token_noise = to_device(noise, scores.device).view(rows, -1, 2, block_size).unbind(dim=2)
    block = (blocks.logsumexp(dim=2)[:, None] + block_noise).argmax(dim=2)
    within = blocks.gather(1, block[:, :, None].expand(-1, -1, block_size))
    return block * block_size + (within + token_noise).argmax(dim=2)


def _greedy_or_sample(
    rows: _ActiveRows,
    settings: DecodeSettings,
    n: int,
    rngs: Sequence[np.random.Generator],
    listeners: Sequence[TokenListener],
) -> list[list[Hypothesis]]:
    """Decode greedily, or sample `n` replies (paths) per source if `rngs` has a generator for each."""
    examples = torch.arange(len(rows.ids))
    replies: list[list[Hypothesis]] = [[] for _ in examples]
    totals = torch.zeros(len(examples), 1)

    def finish(examples: Tensor, ids: Tensor, totals: Tensor) -> None:
        for example, reply in zip(examples.tolist(), rows.hypotheses(ids, totals[:, 0]), strict=True):
            replies[example].append(reply)

    for length in range(settings.reply_limit()):
        logits = rows.next_logits()
        # The paths branch after the first step, so that each context is read only once.
        draws = n if length == 0 else 1
        scores = rows.processed(logits)
        tokens = _sample(scores, rngs) if rngs else scores.argmax(dim=1, keepdim=True)
        tokens, step_log_probs = _on_host(tokens, logits.log_softmax(dim=1).gather(1, tokens))
        totals, tokens = (totals + step_log_probs).view(-1, 1), tokens.flatten()
        ended = tokens == rows.eos
        if listeners:
            chosen = zip(examples.tolist(), tokens.tolist(), strict=True)
            ended |= torch.tensor([not listeners[example](token) for example, token in chosen])
        if draws == 1 and not ended.any():
            rows.extend(tokens)
            continue
        stopping, continuing = ended.nonzero()[:, 0], (~ended).nonzero()[:, 0]
        ended_ids = torch.cat([rows.ids[stopping // draws], tokens[stopping, None]], dim=1)
        finish(examples[stopping // draws], ended_ids, totals[stopping])
        if draws == 1:
            continuing = _with_fewest_moves(continuing, stopping)
        parents = continuing // draws
        examples, totals = examples[parents], totals[continuing]
        rngs = rngs and [rngs[path] for path in continuing.tolist()]
        rows.extend(tokens[continuing], parents)
        if not len(examples):
            break
    finish(examples, rows.ids, totals)
    return [sorted(hypotheses, key=lambda reply: -reply.log_probability) for hypotheses in replies]


def _with_fewest_moves(continuing: Tensor, stopping: Tensor) -> Tensor:
    """Order the continuing rows so that few move in the cache: the last rows fill the stopped rows' gaps."""
    rows = torch.arange(len(continuing))
    rows[stopping[stopping < len(rows)]] = continuing[continuing >= len(rows)]
    return rows


def _beam_search(rows: _ActiveRows, settings: DecodeSettings, n: int) -> list[list[Hypothesis]]:
    """Run beam search.

    An example is done once `beams` finished replies match or outscore its best unfinished beam.
    Beams are ranked by `totals`, which include the repetition penalty. `log_probabilities` exclude it.
    """
    beams, examples = max(settings.beams, n), torch.arange(len(rows.ids))
    replies: list[list[tuple[float, Hypothesis]]] = [[] for _ in examples]
    # The length-normalised scores of the finished replies, best first.
    finished = torch.full((len(examples), beams), -torch.inf)
    totals = torch.zeros(len(examples), 1)  # the first step needs only one row per example
    log_probabilities = torch.zeros_like(totals)
    for length in range(1, settings.reply_limit() + 1):
        scores = rows.next_logits().log_softmax(dim=1)
        # Keep twice as many candidates as beams, so that enough remain after some end at this step.
        top = rows.processed(scores).topk(min(2 * beams, scores.shape[1]))
        top_tokens, step_scores, step_log_probs = _on_host(
            top.indices, top.values, scores.gather(1, top.indices)
        )
        candidates = (totals.reshape(-1, 1) + step_scores).view(len(examples), -1)
        best = candidates.topk(min(2 * beams, candidates.shape[1]))
        tokens = top_tokens.view(len(examples), -1).gather(1, best.indices)
        extended = log_probabilities.reshape(-1, 1) + step_log_probs
        log_probabilities = extended.view(len(examples), -1).gather(1, best.indices)
        first_rows = torch.arange(len(examples))[:, None] * totals.shape[1]
        parents = first_rows + best.indices // top_tokens.shape[1]
        ends = (tokens == rows.eos) | (length == settings.reply_limit())

        penalty = length**settings.length_penalty
        end_scores = (best.values / penalty).masked_fill(~ends, -torch.inf)[:, :beams]
        new_finished = (end_scores > finished[:, n - 1, None]).nonzero(as_tuple=True)
        sequences = torch.cat([rows.ids[parents[new_finished]], tokens[new_finished][:, None]], dim=1)
        hypotheses = rows.hypotheses(sequences, log_probabilities[new_finished])
        ranked = zip(
            examples[new_finished[0]].tolist(), best.values[new_finished].tolist(), hypotheses, strict=True
        )
        for example, total, reply in ranked:
            replies[example].append((total / penalty, reply))
        finished = torch.cat([finished, end_scores], dim=1).topk(beams).values

        kept = best.values.masked_fill(ends, -torch.inf).topk(min(beams, ends.shape[1]))
        continuing = kept.values[:, 0] / penalty > finished[:, -1]
        if not continuing.any():
            break
        rows.extend(
            tokens.gather(1, kept.indices)[continuing],
            parents.gather(1, kept.indices)[continuing],
            same_sources=kept.values.shape == totals.shape and bool(continuing.all()),
        )
        examples, finished, totals = examples[continuing], finished[continuing], kept.values[continuing]
        log_probabilities = log_probabilities.gather(1, kept.indices)[continuing]
    return [
        [reply for _, reply in sorted(hypotheses, key=lambda pair: -pair[0])[:n]] for hypotheses in replies
    ]
