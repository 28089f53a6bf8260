"""A system that reranks the candidates of another system."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from datamodules.queries import Query
from lightning_modules.inference.reranker import Candidate, Reranker
from retort.config.targets import Target
from retort.pipeline.loaded_model import computing_in
from retort.pipeline.stages.tune import TuneReranker
from retort.run.stage import Stage
from retort.run.system import System, Wrapper
from retort_core.errors import UserError
from retort_core.files import read_json


class Reranked(Wrapper):
    """A system that replies with the candidate that the reranker scores highest.

    Only the `reply` method reranks. The `candidates` method keeps the wrapped system's order.
    """

    splits = ()

    @cached_property
    def reranker(self) -> Reranker:
        return Target.named_in(self.run.values, "rerank", Reranker)()

    def stages(self) -> list[Stage]:
        stages: list[Stage] = [TuneReranker(self)] if self.reranker.tune_examples else []
        return stages

    def scorer(self) -> System | None:
        """Return the wrapped system's scorer, since reranking does not change perplexity."""
        return self.inner.scorer()

    def check(self) -> None:
        self.reranker.check_for_run(self.run)

    def check_method(self, method: Any) -> None:
        self.reranker.check_for_method(method)

    def load(self) -> None:
        self.reranker.load_for_run(self.run)
        if isinstance(self.reranker, nn.Module):
            self.reranker.to(self.run.device).eval()
        tuning = self.run.folder.reranker_tuning(self.name)
        if f"tune {self.name}" in self.run.stages and tuning.exists():
            self.reranker.tuned = read_json(tuning)

    def rewrite(self, query: Query) -> Query:
        """Add the reranker's decoding settings, such as sampling, to the query."""
        current = replace(self.inner.decode_settings(), **query.decoding)
        wanted = asdict(self.reranker.decoding(replace(current)))  # a copy, which the reranker may change
        changes = {key: value for key, value in wanted.items() if value != getattr(current, key)}
        return replace(query, decoding={**query.decoding, **changes})

    def batched(self, queries: Sequence[Query], n: int = 1) -> list[list[Query]]:
        candidates = self.run.config.rerank.candidates if n == 1 else n
        batches = self.inner.batched(list(map(self.rewrite, queries)), candidates)
        # Undo the rewriting, because `candidates` rewrites each query again.
        return [[replace(query, decoding=queries[0].decoding) for query in batch] for batch in batches]

    def context_of(self, query: Query) -> list[str]:
        """Return the context that the reranker receives for this query.

        If the reranker `reads_grounding`, the context includes any persona, document or system prompt.
        """
        if self.reranker.reads_grounding:
            return [message["content"] for message in query.messages]
        return query.utterances

    def reply(self, queries: Sequence[Query]) -> list[Candidate]:
        return [candidates[int(scores.argmax())] for candidates, scores in self.scored_candidates(queries)]

    def scored_candidates(self, queries: Sequence[Query]) -> list[tuple[list[Candidate], np.ndarray]]:
        """Return each query's candidates, with the reranker's score for each."""
        candidate_lists = self.checked(self.candidates(queries, self.run.config.rerank.candidates), queries)
        contexts = list(map(self.context_of, queries))
        with torch.no_grad(), computing_in(self.run.precision, torch.device(self.run.device)):
            scores = self.reranker.batch_scores(queries[0].task, contexts, candidate_lists)
        return [
            (candidates, self._checked_scores(candidates, given))
            for candidates, given in zip(candidate_lists, scores, strict=True)
        ]

    def _checked_scores(self, candidates: list[Candidate], given: Sequence[float]) -> np.ndarray:
        scores = np.array([float(score) for score in given])
        if len(scores) != len(candidates) or np.isnan(scores).any():
            raise UserError(f"{type(self.reranker).__name__}.scores must give a number for each candidate.")
        return scores
