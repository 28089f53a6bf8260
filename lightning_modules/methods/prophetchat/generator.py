"""ProphetChat's generator: a gated mixture of a forward model and a backward model.

The forward model reads the context. The backward model reads an imagined future, which is a sampled utterance
that might follow the response. A selector scores how well an utterance follows a context. A "talk" is a
dialogue as token ids, a `TokenizedDialogue`.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, nll_loss

from datamodules.batch import Batch, Direction
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.inference.decoding import Steps, generate
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.inference.seeding import child_seeds, given_or_drawn
from lightning_modules.methods.prophetchat.selector import Selector
from lightning_modules.methods.prophetchat.talks import TokenizedDialogue, as_direction, tokenized_dialogues
from lightning_modules.settings import DecodeSettings
from lightning_modules.training.memory import TokenBytes
from retort_core.errors import require

T = TypeVar("T")

_TOP_K = 10
_PAPER_WIDTH = 512
_SAMPLES_AT_ONCE = 1024
_FUTURES, _REPLIES = range(2)  # ids of two independent streams of sampling seeds


@dataclass
class ProphetOptions:
    # A null takes the paper's value: samples=10 and kept=5. If `model.width` is below the paper's 512, the
    # defaults are cheaper: samples=5 and kept=1.
    samples: int | None = None  # the responses sampled per context, and the futures sampled per response
    kept: int | None = None  # the number of best responses, and of best futures, to keep
    imagined_tokens: int = 40  # the maximum length of an imagined utterance
    gate_steps: int = 200  # the gate's training steps, which come after all other training
    gate_lr: float = 3e-3

    def __post_init__(self) -> None:
        for key, value in asdict(self).items():
            require(value is None or value > 0, f"model.{key}", value, "above 0")
        if self.kept is not None:
            require(
                self.kept <= (self.samples or 0), "model.kept", self.kept, "null, or at most model.samples"
            )


def _in_groups(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _derived_seeds(seeds: np.ndarray, stream: int, count: int) -> np.ndarray:
    """Derive `count` seeds from each of `seeds`. The result is flat, and grouped by the original seed."""
    return np.column_stack([child_seeds(seeds, stream, index) for index in range(count)]).flatten()


class Prophet(Generator):
    def __init__(self, backbone: EncoderDecoder, options: ProphetOptions) -> None:
        super().__init__()
        self.options, self.layout = options, backbone.layout
        samples, kept = (10, 5) if backbone.width >= _PAPER_WIDTH else (5, 1)
        self.samples = options.samples or samples
        self.kept = options.kept or min(kept, self.samples)
        self.from_past, self.from_future = backbone, copy.deepcopy(backbone)
        self.selector, self.gate = Selector(backbone), nn.Linear(2 * backbone.width, 1)

    def direction(self, talks: Sequence[TokenizedDialogue]) -> Direction:
        """Batch the talks as model inputs."""
        return as_direction(talks, self.layout, self.gate.weight.device)

    def mixture(self, logits: Sequence[Tensor], states: Sequence[Tensor]) -> Tensor:
        """Return log(g * p_forward + (1 - g) * p_backward), where the gate g reads both models' states."""
        gate = self.gate(torch.cat(list(states), dim=1)).float()
        forward, backward = (side.log_softmax(dim=1) for side in logits)
        return torch.logaddexp(logsigmoid(gate) + forward, logsigmoid(-gate) + backward)

    @torch.no_grad()
    def imagine(
        self, talks: Sequence[TokenizedDialogue], seeds: np.ndarray | None = None
    ) -> Iterator[list[TokenizedDialogue]]:
        """Yield each talk's best imagined futures, best first.

        Responses are sampled for the talk, and futures are sampled for the best responses. A future is ranked
        by the sum of the selector's scores for the response and for the future.
        """
        kept, samples = self.kept, self.samples
        seeds, size = given_or_drawn(seeds, len(talks)), max(1, _SAMPLES_AT_ONCE // (kept * samples))
        for start in range(0, len(talks), size):
            group, group_seeds = talks[start : start + size], seeds[start : start + size]
            responses, scores = self._sample_and_score(group, group_seeds)
            best = scores.topk(kept)
            with_response = [
                talk.followed_by(choices[index], self.layout)
                for talk, choices, indices in zip(group, responses, best.indices.tolist(), strict=True)
                for index in indices
            ]
            futures, scores = self._sample_and_score(
                with_response, _derived_seeds(group_seeds, _FUTURES, kept)
            )
            best_pairs = (
                (best.values[:, :, None] + scores.view(len(group), kept, samples)).flatten(1).topk(kept)
            )
            for talk, imagined, indices in zip(
                group, _in_groups(futures, kept), best_pairs.indices.tolist(), strict=True
            ):
                yield [
                    talk.alone(imagined[index // samples][index % samples], self.layout) for index in indices
                ]

    def _sample_and_score(
        self, talks: Sequence[TokenizedDialogue], seeds: np.ndarray
    ) -> tuple[list[list[list[int]]], Tensor]:
        """Sample next utterances for each talk. Return them with the log-sigmoid of their selector scores."""
        sampling = DecodeSettings(top_k=_TOP_K, max_tokens=self.options.imagined_tokens)
        direction = self.direction(talks)
        direction.source.seeds = seeds
        sampled = self.from_past.search(direction, sampling, self.samples)
        utterances = [[[*reply.ids, self.layout.eos] for reply in hypotheses] for hypotheses in sampled]
        return utterances, logsigmoid(self.selector(talks, utterances))

    @torch.no_grad()
    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        talks, kept = tokenized_dialogues(batch.forward.source, batch.forward.prefix), self.kept
        seeds = given_or_drawn(batch.forward.source.seeds, len(talks))
        past = self.direction([talk for talk in talks for _ in range(kept)])
        future = self.direction([talk for futures in self.imagine(talks, seeds) for talk in futures])
        steps = _MixedSteps(
            self, [self.from_past.start(past, "final"), self.from_future.start(future, "final")]
        )
        decoded = generate(
            steps, past.prefix, self.layout.eos, decode, seeds=_derived_seeds(seeds, _REPLIES, kept)
        )
        replies = _in_groups([best for best, *_ in decoded], kept)
        scores = self.selector(
            talks, [[[*reply.ids, self.layout.eos] for reply in hypotheses] for hypotheses in replies]
        )
        orders = scores.argsort(dim=1, descending=True, stable=True).tolist()
        return [
            [hypotheses[index] for index in order[:n]]
            for hypotheses, order in zip(replies, orders, strict=True)
        ]

    def log_probabilities(self, forward: Direction) -> Tensor:
        """Return log-probabilities (target tokens, vocabulary), given each row's best imagined future."""
        talks = tokenized_dialogues(forward.source, forward.prefix)
        futures = [best for best, *_ in self.imagine(talks, forward.source.seeds)]
        backward = replace(forward, source=self.direction(futures).source)
        states = [self.from_past.target_states(forward), self.from_future.target_states(backward)]
        return self.mixture([self.from_past.logits(states[0]), self.from_future.logits(states[1])], states)

    def score(self, batch: Batch) -> Tensor:
        target = batch.forward.target
        return -target.row_sums(
            nll_loss(self.log_probabilities(batch.forward), target.tokens, reduction="none")
        )

    def token_embeddings(self) -> Tensor:
        return self.from_past.token_embeddings()

    def token_bytes(self) -> TokenBytes:
        return TokenBytes(*(self.kept * size for size in self.from_past.token_bytes()))


class _MixedSteps:
    def __init__(self, prophet: Prophet, parts: list[Steps]) -> None:
        self.prophet, self.parts = prophet, parts

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        logits, states = zip(*(part.read(ids) for part in self.parts), strict=True)
        return self.prophet.mixture(logits, states), states[0]

    def select(self, rows: Tensor, same_sources: bool) -> None:
        for part in self.parts:
            part.select(rows, same_sources)
