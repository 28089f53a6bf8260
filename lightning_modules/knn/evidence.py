"""Explaining a kNN-Chat reply: each token's probabilities, and the training dialogues that support it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from datamodules.batch import Batch
from datamodules.dialogue import Dialogue
from lightning_modules.knn.generator import KnnGenerator

_ORIGINS_PER_TOKEN = 3


@dataclass(frozen=True)
class SupportingResponse:
    """A training response that supports a token of a reply: kNN retrieved that token from this response.

    Attributes:
        dialogue: The dialogue's index in the training split, from 0.
        turn: The response's index in that dialogue, from 0.
        context: The utterance that the response answers.
        response: The response's text.
        share: The part of the token's kNN probability that comes from this response.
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
        model: The token's probability under the model alone.
        knn: The token's probability under the kNN distribution.
        mixed: The token's probability under the mixture of the two.
        origins: The training responses that support the token most.
    """

    text: str
    model: float
    knn: float
    mixed: float
    origins: list[SupportingResponse]


@dataclass(frozen=True)
class Explanation:
    """A reply and where it came from.

    Attributes:
        task: The languages of the context and the response, such as `en-en`.
        context: The utterances that the reply answers.
        reply: The reply's text.
        tokens: The kNN evidence for each token, if kNN was used. The last token is EOS, unless the reply was
            truncated.
        evidence: Any other information about how the reply was chosen, such as a reranker's scores.
    """

    task: str
    context: list[str]
    reply: str
    tokens: list[TokenEvidence]
    evidence: Mapping[str, Any] = field(default_factory=dict)


def explain(
    generator: KnnGenerator, batch: Batch, training: Sequence[Dialogue], tasks: list[str]
) -> list[TokenEvidence]:
    """Return the evidence for each token of the reply in `batch`, which must have a single example.

    `training` holds the training dialogues, and `tasks` the run's language pairs, in the run's order.
    """
    if (retriever := generator.retriever(batch)) is None:
        return []
    states = generator.backbone.token_states(batch.forward, generator.key_layer)
    logits, neighbours = generator.backbone.logits(states.final), retriever.neighbours(states.keys)
    model, mixed = (
        scores.softmax(dim=1).gather(1, states.tokens[:, None])
        for scores in (logits, retriever.mixer.mix(logits.clone(), neighbours))
    )
    weights = retriever.mixer.shares(neighbours)
    matching_weights = weights * (neighbours.tokens == states.tokens[:, None])
    shares = (matching_weights / weights.sum(dim=1, keepdim=True)).nan_to_num(0.0)

    def origins(position: int) -> list[SupportingResponse]:
        totals: dict[tuple[int, ...], float] = defaultdict(float)
        for entry, share in zip(
            neighbours.entries[position].tolist(), shares[position].tolist(), strict=True
        ):
            if share > 0:
                totals[tuple(retriever.store.origins[entry, :3].tolist())] += share
        supporting = []
        for (task, dialogue, turn), share in sorted(totals.items(), key=lambda item: -item[1]):
            sources, targets = (training[dialogue].texts(language) for language in tasks[task].split("-"))
            supporting.append(SupportingResponse(dialogue, turn, sources[turn - 1], targets[turn], share))
        return supporting[:_ORIGINS_PER_TOKEN]

    return [
        TokenEvidence(
            text,
            float(model[position]),
            float(shares[position].sum()),
            float(mixed[position]),
            origins(position),
        )
        for position, text in enumerate(map(generator.backbone.tokenizer.shown, states.tokens.tolist()))
    ]
