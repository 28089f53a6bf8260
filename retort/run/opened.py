"""A trained run's generator, and the systems that are made of it."""

from dataclasses import replace
from functools import cached_property

import torch

from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules import ranks
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.starting_point import starting_shape
from lightning_modules.inference.generator import Generator
from lightning_modules.inference.reranker import Reranker
from lightning_modules.inference.system import System
from lightning_modules.inference.texts import TextScorer
from lightning_modules.knn_chat import KnnChat
from lightning_modules.saving import load_backbone, load_method
from lightning_modules.seq2seq import Seq2Seq
from retort.config.targets import Target
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.run.folder import RunFolder
from retort.run.systems import SystemPlan
from retort_core.files import file_hash, read_json
from retrieval.datastore import Provenance
from retrieval.retriever import Retriever


def make_reranker(values: Values) -> Reranker | None:
    if not values["rerank"]["_target_"]:
        return None
    reranker: Reranker = Target.named_in(values, "rerank", Reranker)()
    reranker.check_tasks(typed_config(values).data.parsed_tasks)
    return reranker


class OpenedRun:
    """It imports the code that `values` name as it needs it, so the caller must have the user's leave."""

    def __init__(self, folder: RunFolder, values: Values, tokenizer: DialogueTokenizer) -> None:
        self.folder, self.values, self.tokenizer = folder, values, tokenizer
        self.config = typed_config(values)

    @cached_property
    def shape(self) -> Shape:
        return starting_shape(replace(self.config.model, pretrained=str(self.folder.path)))

    @cached_property
    def _method(self) -> Seq2Seq | None:
        """Kept beside its generator, whose hooks may use its other modules."""
        if not ranks.on_first(lambda: self.folder.has_own_generator):
            return None
        target = Target.named_in(self.values, "model", Seq2Seq)
        return load_method(self.folder.best_checkpoint, target.function).eval()  # type: ignore[arg-type]

    @cached_property
    def generator(self) -> Generator:
        if self._method is None:
            return load_backbone(self.folder.best_checkpoint, self.tokenizer)
        return self._method.configure_generator().eval()

    @property
    def modules(self) -> torch.nn.Module:
        """All that must be on the device for the generator to work."""
        return self._method or self.generator

    @cached_property
    def provenance(self) -> Provenance:
        weights = ranks.on_first(lambda: file_hash(self.folder.best_checkpoint))
        return Provenance(weights, self.tokenizer.fingerprint, self.config.knn.key_layer)

    def system(self, plan: SystemPlan) -> System:
        config, generator, reranker = self.config, self.generator, None
        if plan.retrieval:
            provenance = self.provenance

            def open_retriever(language: str, device: torch.device) -> Retriever:
                return Retriever.open(self.folder.datastores / language, provenance, config.knn, device)

            generator = KnnChat(generator, open_retriever, config.knn.key_layer)
        if plan.reranker:
            reranker = make_reranker(self.values)
            assert reranker is not None
            if reranker.companion_name:
                reranker.require_companion((path := self.folder.companion(reranker.companion_name)).exists())
                companion = System(
                    path.stem, load_backbone(path, self.tokenizer), self.tokenizer, config.decode
                )
                reranker.companion = TextScorer(companion, replace(config.data, labels=False))
            tuning = self.folder.reranker_tuning(plan.name)
            reranker.tuned = ranks.on_first(lambda: read_json(tuning) if tuning.exists() else None)
        candidates = config.rerank.candidates if reranker else 1
        system = System(
            plan.name, generator, self.tokenizer, config.decode, config.seed, reranker, candidates
        )
        system.add_module("origin", self.modules)
        return system
