"""The run's model as a system: from text to token ids, through a generator, and back."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from lightning.fabric.utilities import move_data_to_device

from datamodules.batch import Batch, Padded
from datamodules.batching import sorted_batches
from datamodules.queries import Query, by_task, examples_of
from datamodules.settings import Task
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.encoding import EncodedSplit
from lightning_modules.backbones.causal import Causal
from lightning_modules.backbones.context_cache import ContextCache
from lightning_modules.inference.generator import ConfiguredGenerator, Generator, Hypothesis
from lightning_modules.inference.reranker import Candidate
from lightning_modules.settings import DecodeSettings
from retort.pipeline.loaded_model import loaded_model
from retort.pipeline.stages.context import ContextUse
from retort.pipeline.stages.lengths import Lengths
from retort.run.stage import Stage
from retort.run.system import System


class _Tokenised(NamedTuple):
    """The token ids of some queries of one task."""

    split: EncodedSplit
    lengths: np.ndarray  # (rows, 1): the number of tokens in each model input
    rows: dict[Hashable, int]  # each query's index in `split`, by its `_model_input`


def _model_input(query: Query) -> Hashable:
    """Return the fields that determine a query's token ids, apart from its task."""
    return tuple(query.context), query.grounding, tuple(query.roles or ()), tuple(query.labels.items())


class GeneratorSystem(System):
    """A system that replies and scores with a `Generator` and the run's tokenizer."""

    splits = ()

    def load_generator(self) -> Generator:
        return loaded_model(self.run).generator

    def load(self) -> None:
        run = self.run
        self.model, self.tokenizer, self.labels = loaded_model(run), run.tokenizer, run.training_labels
        self.data = run.config.data.within(self.tokenizer.layout.limits)
        self.responder = ConfiguredGenerator(
            self.load_generator(), self.tokenizer, run.config.decode, run.config.seed
        )
        self._tokenised: dict[str, _Tokenised] = {}

    def decode_settings(self) -> DecodeSettings:
        return self.run.config.decode.within(self.run.tokenizer.layout.limits)

    @property
    def streams_tokens(self) -> bool:
        return self.responder.generator.streams_tokens

    def prompt_lengths(self, queries: Sequence[Query]) -> list[int]:
        """Return the number of tokens that the model reads for each query, after any truncation."""
        tokenised, rows = self._tokenise(queries)
        return tokenised.lengths[rows, 0].tolist()

    def explain(self, query: Query, ids: Sequence[int]) -> dict[str, Any]:
        """Return details of how a reply's tokens were chosen, such as their kNN neighbours.

        This is costly, so it is called only for a query with `explain` set.
        """
        return {}

    def batched(self, queries: Sequence[Query], n: int = 1) -> list[list[Query]]:
        return [
            batch for task_queries in by_task(queries) for batch in self._batches_of_task(task_queries, n)
        ]

    def _batches_of_task(self, queries: Sequence[Query], n: int) -> list[list[Query]]:
        decode = self._responder_for(queries[0]).decode
        batches = self._by_length(queries, most_rows=max(1, decode.batch_size // n))
        return [[queries[position] for position in positions] for positions in batches]

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        responder, by_position = self._responder_for(queries[0]), {}
        # The queries are batched again, because a wrapper may have added text to them after `batched` ran,
        # and because a stage may pass more than one batch's worth.
        for positions in self._by_length(queries, most_rows=max(1, responder.decode.batch_size // n)):
            batch_queries = [queries[position] for position in positions]
            batch = self.batch_of(batch_queries)
            batch.forward.source.listeners = [query.listener for query in batch_queries if query.listener]
            with self.model.computing():
                hypotheses = responder.hypotheses(batch, n)
            for position, best in zip(positions, hypotheses, strict=True):
                by_position[position] = self._as_candidates(
                    queries[position], best, responder.decode.reply_limit()
                )
        return [by_position[position] for position in range(len(queries))]

    def _as_candidates(self, query: Query, hypotheses: list[Hypothesis], limit: int) -> list[Candidate]:
        """Decode hypotheses into candidates. `limit` includes the EOS, which a hypothesis omits."""
        texts, candidates = self.tokenizer.decode([hypothesis.ids for hypothesis in hypotheses]), []
        for text, (ids, log_probability) in zip(texts, hypotheses, strict=True):
            evidence: dict[str, Any] = {"cut": True} if len(ids) >= limit else {}
            if query.explain:
                evidence |= self.explain(query, [*ids, self.tokenizer.layout.eos][:limit])
            candidates.append(Candidate(text, log_probability, evidence, tuple(ids)))
        return candidates

    def score(self, queries: Sequence[Query], replies: Sequence[str]) -> list[float]:
        targets = [[*ids, self.tokenizer.layout.eos] for ids in self.tokenizer.encode(replies)]
        for number, ids in enumerate(targets, start=1):
            self.model.shape.require_room_for_reply(f"The length of reply {number}", len(ids), self.data)
        return self.score_ids(queries, targets)

    def score_ids(self, queries: Sequence[Query], targets: Sequence[Sequence[int]]) -> list[float]:
        """Return the log-probability of each target after its query."""
        scores: dict[int, float] = {}
        for positions in self._by_length(queries, targets=targets) if queries else []:
            batch = self.batch_of(
                [queries[index] for index in positions], [targets[index] for index in positions]
            )
            with self.model.computing():
                scores.update(zip(positions, self.responder.score(batch).tolist(), strict=True))
        return [scores[position] for position in range(len(targets))]

    def batch_of(self, queries: Sequence[Query], targets: Sequence[Sequence[int]] = ()) -> Batch:
        """Return the queries as one batch on the model's device, with any given replies as its targets."""
        tokenised, rows = self._tokenise(queries)
        batch = tokenised.split.batch(rows)
        if targets:
            target = Padded.of(list(map(np.array, targets)), self.tokenizer.layout.pad)
            batch.forward = replace(batch.forward, target=target)
        # `batch.rows` and `batch.number` determine the sampling seeds.
        batch.rows = np.array([query.number for query in queries])
        batch.number = int(batch.rows.min())
        return move_data_to_device(batch, self.model.device)

    def _responder_for(self, query: Query) -> ConfiguredGenerator:
        if not query.decoding:
            return self.responder
        decode = replace(self.decode_settings(), **query.decoding)
        return ConfiguredGenerator(self.responder.generator, self.tokenizer, decode, self.run.config.seed)

    def _by_length(
        self, queries: Sequence[Query], most_rows: int | None = None, targets: Sequence[Sequence[int]] = ()
    ) -> list[list[int]]:
        """Group the queries' positions into batches of similar length that fit the device."""
        (tokenised, rows), costs = self._tokenise(queries), self.model.costs
        lengths = tokenised.lengths[rows]
        if targets:
            lengths = np.column_stack([lengths, list(map(len, targets))])
        tokens, groups = costs.tokens(self.data.device_tokens), tokenised.split.source_groups(rows)
        batches = sorted_batches(np.arange(len(rows)), lengths, tokens, most_rows, costs, groups)
        return [positions.tolist() for positions in batches]

    def _tokenise(self, queries: Sequence[Query]) -> tuple[_Tokenised, np.ndarray]:
        """Return the queries' token ids, and each query's row in them.

        The most recent result for each task is cached, so that batching and replying share one tokenisation.
        """
        task, inputs = queries[0].task, list(map(_model_input, queries))
        cached = self._tokenised.get(task)
        if cached is None or not all(key in cached.rows for key in inputs):
            examples = examples_of(queries, Task.parse(task))
            examples = replace(examples, dialogues=list(map(self.labels.filled, examples.dialogues)))
            split = encode_split(examples, self.tokenizer, replace(self.data, tasks=[task]))
            rows = {key: row for row, key in enumerate(inputs)}
            cached = self._tokenised[task] = _Tokenised(split, split.lengths()[:, :1], rows)
        return cached, np.array([cached.rows[key] for key in inputs])


class Model(GeneratorSystem):
    """The run's trained model by itself."""

    settings = ("decode", "trainer.precision")
    needs = ("fit",)
    uses_model = True

    @contextmanager
    def in_conversation(self) -> Iterator[None]:
        """Let a causal model on a CPU keep its keys and values between turns. GPU memory is too scarce."""
        model = loaded_model(self.run)
        if not (isinstance(model.generator, Causal) and model.device.type == "cpu"):
            yield
            return
        model.generator.context_cache = ContextCache()
        try:
            yield
        finally:
            model.generator.context_cache = None

    def later_stages(self) -> list[Stage]:
        return [ContextUse(), Lengths()]
