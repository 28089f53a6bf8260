"""The run's model by itself: from text to token ids, through the generator, and back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from lightning.fabric.utilities import move_data_to_device

from datamodules.batch import Batch, Padded
from datamodules.batching import sorted_batches
from datamodules.queries import Query, examples_of
from datamodules.settings import Task
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.encoding import EncodedSplit
from lightning_modules.inference.reranker import Candidate
from lightning_modules.inference.responder import Responder
from retort.pipeline.stages.context import ContextUse
from retort.pipeline.stages.lengths import Lengths
from retort.run.stage import Stage
from retort.run.system import System


class Model(System):
    settings = ("decode", "trainer.precision")
    splits = ()
    needs = ("fit",)
    uses_model = True

    def later_stages(self) -> list[Stage]:
        return [ContextUse(), Lengths()]

    def load(self) -> None:
        """A wrapper may then put another `generator` or `decode` in place."""
        run, limits = self.run, self.run.tokenizer.layout.limits
        self.generator = run.model.generator
        self.decode, self.data = run.config.decode.within(limits), run.config.data.within(limits)

    @property
    def responder(self) -> Responder:
        return Responder(self.generator, self.run.tokenizer, self.decode, self.run.config.seed)

    def batches(self, queries: Sequence[Query], n: int = 1) -> list[list[int]]:
        return [rows.tolist() for rows in self._sorted(self._encoded(queries), n)] if queries else []

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        split, responder, found = self._encoded(queries), self.responder, {}
        limit = responder.decode.reply_limit()  # it counts the EOS, which a hypothesis leaves out
        for rows in self._sorted(split, n):
            with self.run.model.computing():
                hypotheses = responder.hypotheses(self._batch(split, rows, queries), n)
            for row, each in zip(rows.tolist(), hypotheses, strict=True):
                texts = self.run.tokenizer.decode([one.ids for one in each])
                found[row] = [
                    Candidate(
                        text,
                        one.log_probability,
                        {"cut": True} if len(one.ids) >= limit else {},
                        tuple(one.ids),
                    )
                    for text, one in zip(texts, each, strict=True)
                ]
        return [found[row] for row in range(len(queries))]

    def score(self, queries: Sequence[Query], replies: Sequence[str]) -> list[float]:
        targets = [[*ids, self.run.tokenizer.layout.eos] for ids in self.run.tokenizer.encode(replies)]
        for number, ids in enumerate(targets, start=1):
            self.run.model.shape.require_room_for_reply(f"The length of reply {number}", len(ids), self.data)
        return self.score_ids(queries, targets)

    def score_ids(self, queries: Sequence[Query], targets: Sequence[Sequence[int]]) -> list[float]:
        if not queries:
            return []
        split, model, scores = self._encoded(queries), self.run.model, dict[int, float]()
        lengths = np.column_stack([split.lengths()[:, 0], list(map(len, targets))])
        every, tokens = np.arange(len(targets)), model.costs.tokens(self.data.device_tokens)
        for rows in sorted_batches(every, lengths, tokens, None, model.costs, split.source_groups(every)):
            with model.computing():
                found = self.responder.score(self._batch(split, rows, queries, targets))
            scores.update(zip(rows.tolist(), found.tolist(), strict=True))
        return [scores[row] for row in range(len(targets))]

    def batch_of(self, query: Query, target: Sequence[int]) -> Batch:
        return self._batch(self._encoded([query]), np.arange(1), [query], [target])

    def _encoded(self, queries: Sequence[Query]) -> EncodedSplit:
        task, filled = Task.parse(queries[0].task), self.run.training_labels.filled
        examples = examples_of(queries, task)
        examples = replace(examples, dialogues=list(map(filled, examples.dialogues)))
        return encode_split(examples, self.run.tokenizer, replace(self.data, tasks=[str(task)]))

    def _sorted(self, split: EncodedSplit, n: int) -> list[np.ndarray]:
        costs, most_rows = self.run.model.costs, max(1, self.decode.batch_size // n)
        rows, tokens = np.arange(len(split.examples)), costs.tokens(self.data.device_tokens)
        return sorted_batches(
            rows, split.lengths()[:, :1], tokens, most_rows, costs, split.source_groups(rows)
        )

    def _batch(
        self,
        split: EncodedSplit,
        rows: np.ndarray,
        queries: Sequence[Query],
        targets: Sequence[Sequence[int]] = (),
    ) -> Batch:
        batch = split.batch(rows)
        if targets:
            target = Padded.of([np.array(targets[row]) for row in rows], split.layout.pad)
            batch.forward = replace(batch.forward, target=target)
        # The seeds follow from these two.
        batch.rows = np.array([queries[row].number for row in rows])
        batch.number = int(batch.rows.min())
        return move_data_to_device(batch, self.run.model.device)
