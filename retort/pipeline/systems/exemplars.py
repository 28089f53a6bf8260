"""A model that reads a few retrieved training examples (exemplars) before each context."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datamodules.exemplars import Exemplar, fitting, shown_to
from datamodules.queries import Query, examples_of
from datamodules.settings import Task
from datamodules.tokens.causal_encoding import encode_split
from lightning_modules.inference.exemplar_pool import ExemplarPool
from lightning_modules.inference.reranker import Candidate
from retort.config.targets import Target
from retort.experiment import exemplar_pool
from retort.run.run import Run
from retort.run.system import Wrapper
from retort_core.errors import UserError
from retrieval.exemplars import ExemplarRetriever


def _pool(run: Run) -> ExemplarPool:
    return exemplar_pool(run.values, run.examples["train"], run.device)


class Exemplars(Wrapper):
    splits = ("train",)
    settings = ("seed",)

    def check(self) -> None:
        Target.named_in(self.run.values, "exemplars", ExemplarRetriever)
        if self.run.config.data.turns == "reversed":
            raise UserError("With data.turns=reversed, a model reads only one utterance. Set exemplars=none.")

    def load(self) -> None:
        self.pool = self.run.cached(_pool)  # shared between systems, since indexing may be slow

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        exemplar_lists = self._exemplars(queries)
        candidate_lists = self.inner.candidates(list(map(shown_to, queries, exemplar_lists)), n)
        return [
            [
                replace(reply, evidence={**reply.evidence, "exemplars": list(map(_as_json, exemplars))})
                for reply in candidates
            ]
            for candidates, exemplars in zip(candidate_lists, exemplar_lists, strict=True)
        ]

    @property
    def streams_tokens(self) -> bool:
        return self.inner.streams_tokens  # this wrapper never changes a reply's text

    def score(self, queries: Sequence[Query], replies: Sequence[str]) -> list[float]:
        return self.inner.score(list(map(shown_to, queries, self._exemplars(queries))), replies)

    def _exemplars(self, queries: Sequence[Query]) -> list[Sequence[Exemplar]]:
        """Retrieve each query's exemplars, and keep as many as fit in the model's input."""
        if not queries:
            return []
        run, task = self.run, Task.parse(queries[0].task)
        nearest = self.pool.nearest(task, [query.context for query in queries])
        if not run.has_model:  # the server's tokenizer is unknown, so none are dropped to fit
            # A query with an empty context gets no exemplars, or its reply would seem to answer the last one.
            pairs = zip(queries, nearest, strict=True)
            return [exemplars if query.utterances else [] for query, exemplars in pairs]
        settings = replace(run.config.data.within(run.tokenizer.layout.limits), tasks=[str(task)])
        return fitting(
            encode_split(examples_of(queries, task), run.tokenizer, settings), nearest, run.tokenizer
        )


def _as_json(exemplar: Exemplar) -> dict[str, Any]:
    return exemplar._asdict() | {"context": list(exemplar.context)}
