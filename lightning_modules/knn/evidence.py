"""Why kNN-Chat said what it said: each token's probabilities, and the training dialogues behind them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from datamodules.batch import Batch
from datamodules.dialogue import Dialogue
from lightning_modules.knn.generator import KnnGenerator

_ORIGINS_PER_TOKEN = 3


@dataclass(frozen=True)
class Origin:
    """A training response whose stored tokens were among the neighbours, and agreed with the reply.

    Attributes:
        dialogue: Its dialogue's number in the training split, from 0.
        turn: Its place in that dialogue, from 0.
        context: The utterance that it answers.
        response: Its text.
        share: Its part of the kNN distribution.
    """

    dialogue: int
    turn: int
    context: str
    response: str
    share: float


@dataclass(frozen=True)
class TokenEvidence:
    """One token of a reply.

    Attributes:
        text: The token, with its spaces made visible.
        model: Its probability under the model alone.
        knn: Its probability under the neighbours.
        mixed: Its probability under their mixture.
        origins: The training responses that back it most.
    """

    text: str
    model: float
    knn: float
    mixed: float
    origins: list[Origin]


@dataclass(frozen=True)
class Explanation:
    """A reply and where it came from.

    Attributes:
        task: Such as `en-en`.
        context: The utterances that it answers.
        reply: Its text.
        tokens: kNN's evidence, if the system has kNN. The last is the reply's end, unless that was cut.
        evidence: What the system's other parts say of it.
    """

    task: str
    context: list[str]
    reply: str
    tokens: list[TokenEvidence]
    evidence: Mapping[str, Any] = field(default_factory=dict)


def explain(
    generator: KnnGenerator, batch: Batch, training: Sequence[Dialogue], tasks: list[str]
) -> list[TokenEvidence]:
    """Look up each token of the batch's one target. `tasks` are the run's, in its order."""
    if (retriever := generator.retriever(batch)) is None:
        return []
    states = generator.backbone.token_states(batch.forward, generator.key_layer)
    logits, neighbours = generator.backbone.logits(states.final), retriever.neighbours(states.keys)
    model, mixed = (
        one.softmax(dim=1).gather(1, states.tokens[:, None])
        for one in (logits, retriever.mixer.mix(logits.clone(), neighbours))
    )
    masses = retriever.mixer.shares(neighbours)
    agreeing = masses * (neighbours.tokens == states.tokens[:, None])
    shares = (agreeing / masses.sum(dim=1, keepdim=True)).nan_to_num(0.0)

    def origins(position: int) -> list[Origin]:
        totals: dict[tuple[int, ...], float] = defaultdict(float)
        for entry, share in zip(
            neighbours.entries[position].tolist(), shares[position].tolist(), strict=True
        ):
            if share > 0:
                totals[tuple(retriever.store.origins[entry, :3].tolist())] += share
        found = []
        for (task, dialogue, turn), share in sorted(totals.items(), key=lambda item: -item[1]):
            past, future = (training[dialogue].texts(language) for language in tasks[task].split("-"))
            found.append(Origin(dialogue, turn, past[turn - 1], future[turn], share))
        return found[:_ORIGINS_PER_TOKEN]

    return [
        TokenEvidence(text, float(model[at]), float(shares[at].sum()), float(mixed[at]), origins(at))
        for at, text in enumerate(map(generator.backbone.tokenizer.shown, states.tokens.tolist()))
    ]
