"""kNN-Chat: the model, with its next-token distribution mixed with a datastore's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from datamodules.queries import Query
from lightning_modules.inference.evidence import TokenEvidence, explain
from lightning_modules.inference.reranker import Candidate
from lightning_modules.knn.knn_chat import KnnChat, keyed, stored_tasks
from retort.config.targets import Target
from retort.pipeline.stages.index import AddKeys, Index, StoreKeys
from retort.pipeline.stages.report import Evidence
from retort.pipeline.stages.tune import TuneKnn
from retort.pipeline.systems.model import Model
from retort.run.stage import Stage
from retort.run.system import System, Wrapper
from retort_core.errors import UserError, require
from retrieval.indexing import check_index
from retrieval.mixing import Mixer
from retrieval.retriever import Retriever
from retrieval.settings import MIXER_KEYS


class Knn(Wrapper):
    inner: Model
    splits = ()

    def name_for(self, part: str) -> str:
        return part

    def mixer(self) -> Mixer:
        """A new one, which is not tuned."""
        target, settings = Target.named_in(self.run.values, "knn", Mixer), self.run.config.knn
        mixer: Mixer = target()
        for key in MIXER_KEYS:
            if key != "k" and getattr(settings, key) is not None and not hasattr(target.options, key):
                raise UserError(f"{type(mixer).__name__} has no option {key}, so knn.{key} must stay null.")
        mixer.k = settings.k or vars(mixer).get("k") or getattr(target.options, "k", None) or mixer.k
        require(isinstance(mixer.k, int) and mixer.k > 0, f"{type(mixer).__name__}.k", mixer.k, "at least 1")
        return mixer

    def scorer(self) -> System:
        return self

    def stages(self) -> list[Stage]:
        has_additions = self.run.record.get("data", {}).get("added_dialogues")
        stores: list[Stage] = [StoreKeys(), *[AddKeys()] * bool(has_additions)]
        return [*stores, Index(stores), *[TuneKnn(self, self.mixer)] * self.mixer().needs_tuning]

    def later_stages(self) -> list[Stage]:
        return [Evidence(self)]

    def check(self) -> None:
        mixer, config = self.mixer(), self.run.config
        check_index(config.knn, torch.device(self.run.device), mixer.k)
        stored_tasks(config.knn, config.data)
        hashes = self.run.record.get("data", {}).get("hashes", {})
        for split in ["valid"] * mixer.needs_tuning + ["test"]:
            if hashes and hashes[split] == hashes["train"]:
                raise UserError(
                    f"The {split} split is the training split, so each kNN query would find itself. "
                    "Hold out other dialogues, or set knn=none."
                )

    def check_method(self, method: Any) -> None:
        keyed(method.configure_generator(), self.run.config.knn.key_layer)

    def load(self) -> None:
        run, settings = self.run, self.run.config.knn

        def open_retriever(language: str, device: torch.device) -> Retriever | None:
            if language not in (task.response for task in stored_tasks(settings, run.config.data)):
                return None
            folder = run.folder.datastore(language)
            return Retriever.open(folder, run.model.provenance, settings, self.mixer(), device)

        self.inner.generator = self.chat = KnnChat(self.inner.generator, open_retriever, settings.key_layer)

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        return [
            [replace(one, evidence={**one.evidence, "tokens": self._explain(query, one)}) for one in found]
            if query.explain
            else found
            for query, found in zip(queries, self.inner.candidates(queries, n), strict=True)
        ]

    def _explain(self, query: Query, candidate: Candidate) -> list[TokenEvidence]:
        run, responder = self.run, self.inner.responder
        batch = self.inner.batch_of(
            query, [*candidate.ids, run.tokenizer.layout.eos][: responder.decode.max_tokens]
        )
        with run.model.computing(), responder.seeded_for(batch):
            return explain(self.chat, batch, run.stored_corpus.splits["train"], run.config.data.tasks)
