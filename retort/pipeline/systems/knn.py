"""kNN-Chat: the model, with its next-token distribution mixed with a datastore's."""

from collections.abc import Sequence
from typing import Any

import torch

from datamodules.queries import Query
from lightning_modules.inference.generator import Generator
from lightning_modules.knn.evidence import explain
from lightning_modules.knn.generator import KnnGenerator, keyed
from lightning_modules.knn.key_encoder import stored_languages, stored_tasks
from lightning_modules.knn.tuning import TUNING_FORMAT
from retort.config.targets import Target
from retort.pipeline.stages.index import AddKeys, Index, StoreKeys
from retort.pipeline.stages.report import Evidence
from retort.pipeline.stages.tune import TuneKnn
from retort.pipeline.systems.model import GeneratorSystem
from retort.run.stage import Stage
from retort.run.system import System, Wrapper
from retort_core.errors import UserError, require
from retort_core.files import read_versioned_json
from retrieval.indexing import check_index
from retrieval.mixing import Mixer
from retrieval.settings import MIXER_KEYS


class Knn(GeneratorSystem, Wrapper):
    """A system that mixes the model's next-token distribution with the datastore's."""

    def name_for(self, part: str) -> str:
        """Return `knn`, rather than `model+knn`."""
        return part

    def mixer(self) -> Mixer:
        """Return a new, untuned mixer, which combines the model's and the neighbours' distributions."""
        target, settings = Target.named_in(self.run.values, "knn", Mixer), self.run.config.knn
        mixer: Mixer = target()
        for key in MIXER_KEYS:
            if key != "k" and getattr(settings, key) is not None and not hasattr(target.options, key):
                raise UserError(f"{type(mixer).__name__} has no option {key}, so knn.{key} must stay null.")
        # The number of neighbours comes from knn.k, or else the mixer instance, its options or its class.
        mixer.k = settings.k or vars(mixer).get("k") or getattr(target.options, "k", None) or mixer.k
        require(isinstance(mixer.k, int) and mixer.k > 0, f"{type(mixer).__name__}.k", mixer.k, "at least 1")
        return mixer

    def tuned_mixer(self, language: str) -> Mixer:
        """Return a mixer with the values that the tune stage chose for this language."""
        if (mixer := self.mixer()).needs_tuning:
            mixer.load(read_versioned_json(self.run.folder.tuning(language), TUNING_FORMAT))
        return mixer

    def scorer(self) -> System:
        return self

    def stages(self) -> list[Stage]:
        store_stages: list[Stage] = [StoreKeys()]
        if self.run.record.get("data", {}).get("added_dialogues"):
            store_stages.append(AddKeys())
        stages = [*store_stages, Index(store_stages)]
        if self.mixer().needs_tuning:
            stages.append(TuneKnn(self, self.mixer))
        return stages

    def later_stages(self) -> list[Stage]:
        return [Evidence(self)]

    def check(self) -> None:
        mixer, config = self.mixer(), self.run.config
        check_index(config.knn, torch.device(self.run.device), mixer.k)
        stored_tasks(config.knn, config.data)  # raises if knn.tasks is invalid
        hashes = self.run.record.get("data", {}).get("hashes", {})
        evaluated = self.run.evaluated_split
        for split in ("valid", evaluated) if mixer.needs_tuning else (evaluated,):
            if hashes and hashes[split] == hashes["train"]:
                raise UserError(
                    f"The {split} split is the training split, so each kNN query would find itself. "
                    "Hold out other dialogues, or set knn=none."
                )

    def check_method(self, method: Any) -> None:
        """Refuse a method whose generator cannot provide datastore keys from `knn.key_layer`."""
        keyed(method.configure_generator(), self.run.config.knn.key_layer)

    def load_generator(self) -> Generator:
        run, model, settings = self.run, self.model, self.run.config.knn
        languages = stored_languages(settings, run.config.data)
        mixers = {language: self.tuned_mixer(language) for language in languages}
        self.generator = KnnGenerator.over_stores(
            model.generator, run.folder.datastores, model.provenance, settings, mixers
        )
        return self.generator

    def explain(self, query: Query, ids: Sequence[int]) -> dict[str, Any]:
        """Return the retrieved neighbours of each token of the reply."""
        batch, training = self.batch_of([query], [ids]), self.run.stored_corpus.splits["train"]
        with self.model.computing(), self.responder.seeded_for(batch):
            return {"tokens": explain(self.generator, batch, training, self.run.config.data.tasks)}
