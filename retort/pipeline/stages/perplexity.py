"""The stage that computes one system's loss on the reference responses of the test set, for perplexity."""

import math
from collections.abc import Sequence

from datamodules.queries import Query
from datamodules.tokens.tokenizer import clipped
from evaluation.scores.perplexity import MAX_TOKEN_LOSS
from retort.pipeline.stages.test import SystemStage, answer_queries
from retort.run.diagnostics import publish_likelihoods
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.system import System
from retort_core.errors import UserError

_MAX_REFERENCE_TOKENS = 1024  # `data.utterance_tokens` is used instead if it is higher


class ScoreReferences(SystemStage):
    """Computes each reference's loss and token count, by task. A reference that is too long gets zeros."""

    def __init__(self, system: System) -> None:
        super().__init__("perplexity", system)
        # Scoring decodes nothing, so of the decoding settings only the seed can affect it.
        self.settings = ["decode.seed" if key == "decode" else key for key in self.settings or ()]

    def run(self, run: Run) -> dict[str, list[tuple[float, int]]]:
        from retort.pipeline.loaded_model import loaded_model  # imports torch

        system, queries = run.system(self.system.name), run.queries("test")
        data = run.config.data.within(run.tokenizer.layout.limits)
        max_tokens = min(
            loaded_model(run).shape.room_for_reply(data), max(_MAX_REFERENCE_TOKENS, data.limits().utterance)
        )
        references = list(map(run.examples["test"].response, range(len(queries))))
        lengths = [
            len(ids) + 1  # includes the end token
            for ids in run.tokenizer.encode([clipped(text, int(max_tokens)) for text in references])
        ]

        def losses(batch: Sequence[Query]) -> list[float]:
            scores = system.score(batch, [references[query.number] for query in batch])
            if len(scores) != len(batch) or any(map(math.isnan, scores)):
                raise UserError(f"The system {system.name} must give a number for each reply that it scores.")
            return [-float(score) for score in scores]

        short_enough = [query for query in queries if lengths[query.number] <= max_tokens]
        reference_losses = answer_queries(system, f"Scoring with {system.name}", losses, short_enough)
        loss_and_length = {
            query.number: (round(min(loss, MAX_TOKEN_LOSS * lengths[query.number]), 5), lengths[query.number])
            for query, loss in zip(short_enough, reference_losses, strict=True)
        }
        return {
            task: [loss_and_length.get(query.number, (0.0, 0)) for query in queries if query.task == task]
            for task in dict.fromkeys(query.task for query in short_enough)
        }

    def publish(self, run: Run, scores: Scores) -> None:
        # A reranked system has the perplexity of the system that proposes its candidates.
        scorers = {name: make().scorer() for name, make in run.system_factories.items()}
        sharing_systems = [
            name for name, scorer in scorers.items() if scorer and scorer.name == self.system.name
        ]
        publish_likelihoods(run, scores, self.system.name, sharing_systems)
