"""kNN-Chat (Liu et al., 2023) as a LightningModule, for use with your own Trainer.

kNN-Chat retrieves similar hidden states from a datastore of the training responses. A mixer then combines
the tokens that followed those states with the model's next-token distribution.
"""

import os
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule

from datamodules.batch import Batch
from datamodules.datamodule import BatchSpec
from evaluation.predictions import Prediction
from lightning_modules.callbacks.scores import TestScores, as_predictions, paired
from lightning_modules.inference.generator import ConfiguredGenerator
from lightning_modules.knn.generator import KnnGenerator
from lightning_modules.knn.key_encoder import KeyEncoder
from lightning_modules.knn.tuning import Tuning, tune_knn
from lightning_modules.seq2seq import Seq2Seq
from retort_core.errors import UserError
from retrieval.datastore import Datastore, Provenance
from retrieval.interpolation import Interpolation, InterpolationOptions
from retrieval.mixing import Mixer
from retrieval.settings import KnnSettings


class KnnChat(LightningModule):
    """Wraps a trained method, so that it replies with kNN-Chat in `trainer.test` and `trainer.predict`.

    Before the first reply, each language's mixer is tuned on validation data, unless `settings` sets k,
    weight and temperature. Test scores are logged as `test/knn/TASK/SUBSET/METRIC`.

    Args:
        method: The trained LightningModule. It must have the weights that the datastores were built with.
        folder: The folder of datastores that the `BuildIndex` callback wrote. KnnChat only reads it.
        settings: The `knn` settings that `BuildIndex` was given. You may change only those for mixing,
            tuning and searching.
        mixer: A mixer to use instead of the default mixer of `knn=tuned`. Set k, weight and temperature on
            the mixer, and not in `settings`. Each language gets a copy.

    Attributes:
        tuning: For each language, the values that tuning chose and the validation perplexities.
    """

    def __init__(
        self,
        method: Seq2Seq,
        folder: str | os.PathLike[str],
        settings: KnnSettings | None = None,
        mixer: Mixer | None = None,
    ) -> None:
        super().__init__()
        self.method, self.folder, self.settings = method, Path(folder), settings or KnnSettings()
        given = (self.settings.k, self.settings.weight, self.settings.temperature)
        if mixer is not None and any(value is not None for value in given):
            raise UserError(
                "With a custom mixer, settings must not set k, weight or temperature. Pass them to "
                f"{type(mixer).__name__} instead."
            )
        self.mixer = mixer or Interpolation(InterpolationOptions(*given, by_distance=True))
        self.tuning: dict[str, Tuning] = {}
        self._tuned_for: Provenance | None = None

    def configure_callbacks(self) -> list[Callback]:
        return [TestScores(self.method.spec.metrics, "knn")]

    def batch_spec(self) -> BatchSpec:
        return self.method.batch_spec()

    def on_test_start(self) -> None:
        self._open_datastores(self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        self._open_datastores(self.trainer.predict_dataloaders)

    def test_step(self, batch: Batch, _: int) -> dict[str, list[str]]:
        return {"replies": self.responder.reply(batch)}

    def predict_step(self, batch: Batch, _: int) -> list[Prediction]:
        loader: Any = self.trainer.predict_dataloaders
        return as_predictions(loader.data, loader.name, paired(batch, self.responder.reply(batch)))

    def teardown(self, stage: str) -> None:
        vars(self).pop("responder", None)  # frees the responder's search index

    def _require_matching_datastores(self, encoder: KeyEncoder) -> None:
        for language in encoder.languages:
            manifest = Datastore(self.folder / language).manifest
            if differing := [
                key for key, value in asdict(encoder.provenance).items() if manifest[key] != value
            ]:
                raise UserError(
                    f"The datastore in {self.folder / language} differs from this method in its "
                    f"{differing[0]}. To rebuild the datastore without training, fit the method with the "
                    "BuildIndex callback and Trainer(max_steps=0)."
                )

    def _open_datastores(self, loader: Any) -> None:
        without_knn = self.method.responder()
        encoder = KeyEncoder.under_trainer(self.trainer, without_knn.generator, loader.data, self.settings)
        self._require_matching_datastores(encoder)
        if self.mixer.needs_tuning and encoder.provenance != self._tuned_for:
            with torch.inference_mode(False):  # a mixer may learn by gradient descent
                self.tuning = tune_knn(self.folder, encoder, lambda: deepcopy(self.mixer))
            self._tuned_for = encoder.provenance
        mixers = {language: deepcopy(self.mixer) for language in encoder.languages}
        for language, tuning in self.tuning.items():
            mixers[language].load(tuning)
        knn = KnnGenerator.over_stores(
            without_knn.generator, self.folder, encoder.provenance, self.settings, mixers
        )
        self.responder = ConfiguredGenerator(knn, without_knn.tokenizer, without_knn.decode, without_knn.seed)
