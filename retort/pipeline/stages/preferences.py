"""The stages of a run that learns from preference pairs: one before fit, and one after it.

A pair is a context with a chosen and a rejected reply. The reference model is the model that training starts
from. A reply's reward is its log-probability under the trained model minus that under the reference model.
"""

import logging
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device

from datamodules.datamodule import DialogueData, SplitLoader
from lightning_modules.backbones.starting_point import starting_backbone
from lightning_modules.inference.generator import ConfiguredGenerator, Generator
from lightning_modules.preference import PreferenceMethod
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.training import ranks
from lightning_modules.training.checkpoint_files import write_checkpoint
from retort.config.targets import Target
from retort.config.values import Values, merged
from retort.experiment import make_method
from retort.pipeline.devices import advising_on_memory
from retort.pipeline.loaded_model import computing_in, loaded_model
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.prepare import training_data_keys
from retort.pipeline.stages.training import Training
from retort.run.fingerprint import Fingerprint
from retort.run.folder import REFERENCE_STAGE
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError

log = logging.getLogger(__name__)


def around_fit(run: Run, fit: Fit) -> list[Stage]:
    """Return `fit`, with this module's stages if the run trains a `PreferenceMethod`."""
    if fit.name in run.stages:  # a finished run may be a stranger's, so its method is not imported
        return [fit, PreferenceAccuracy()] if run.record.get("has_reference_model") else [fit]
    method: Any = Target.named_in(run.values, "model", Seq2Seq).function
    if issubclass(method, PreferenceMethod) and run.config.trainer.max_steps != 0:
        return [ReferenceModel(), fit, PreferenceAccuracy()]
    return [fit]


class ReferenceModel(Stage):
    """Stores the reference model's log-probabilities of the training and validation pairs.

    The model is built from `model.pretrained`, and never from the run's checkpoints.
    """

    name = REFERENCE_STAGE
    splits = ("train", "valid")
    needs = ("prepare",)
    writes = (f"stages/{REFERENCE_STAGE}/*.pt",)
    distributed = True

    def reads(self, values: Values) -> list[str]:
        return ["seed", *training_data_keys(values), "model", "lora", "trainer.precision", "exemplars.train"]

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        return Fit(run.values).file_hashes(run)

    def run(self, run: Run) -> dict[str, int]:
        training = Training(run)
        method, data = training.method, training.data
        assert isinstance(method, PreferenceMethod)
        data.default_spec = method.to(run.device).batch_spec()
        with (
            advising_on_memory(run, "The reference model", data.default_spec.costs),
            computing_in(run.precision, run.device),
            torch.compiler.set_stance("force_eager"),
        ):
            method.measure_reference(data, run.config.trainer.enable_progress_bar)
        method.cpu()  # frees the device for fit
        if ranks.rank() == 0 and method.reference is not None:
            write_checkpoint(run.folder.reference_log_probabilities, method.reference)
        return {split: len(data.pair_rows(split)) for split in self.splits}


class PreferenceAccuracy(Stage):
    """Computes the reward margin of each test pair, and publishes the percentage of positive margins."""

    name = "preference accuracy"
    settings = ("data.test_labels", "trainer.precision")
    splits = ("test",)
    publishes = ("preference_accuracy",)
    distributed = True

    def run(self, run: Run) -> dict[str, Any]:
        model = loaded_model(run)
        loader = model.data.pairs("test")
        if not loader.batches:
            return {"rows": [], "margins": []}
        try:
            reference = _reference_generator(run, model.data)
        except UserError as error:  # `retort eval` must still work without the model that a run started from
            log.warning("Cannot load the reference model: %s", error)
            return {"rows": [], "margins": [], "lacks_reference": True}
        before, after = (_log_odds(run, generator, loader) for generator in (reference, model.generator))
        return {"rows": list(before), "margins": [round(after[row] - before[row], 5) for row in before]}

    def publish(self, run: Run, scores: Scores) -> None:
        result = run.result(self.name)
        if result.get("lacks_reference"):
            scores.stage_scores.notes.append(
                "There is no preference_accuracy, because model.pretrained was missing or had changed."
            )
        if result["rows"]:
            values = [100.0 * (margin > 0) for margin in result["margins"]]
            scores.add(
                *self.publishes, "model", values, result["rows"], title="Pref-acc", value_range=(0, 100)
            )


def _reference_generator(run: Run, data: DialogueData) -> Generator:
    """Build the model that training started from. Raise a UserError if it has changed or is gone."""
    commit = run.record.get("model_commit")
    torch.manual_seed(run.config.seed)  # as in fit, for the embeddings of any added tokens
    if run.has_own_generator:
        values = merged(run.values, {"model": {"revision": commit}})
        generator = make_method(values, data).configure_generator()
    else:  # this imports no user code
        generator = starting_backbone(replace(run.config.model, revision=commit), run.tokenizer)
    now = Fingerprint.of({}, (), Fit(run.values).fixed_hashes(run))
    if any(now.changed_files(Fingerprint.from_json(run.stages[Fit.name]))):
        raise UserError(f"model.pretrained={run.config.model.pretrained} has changed since training.")
    return generator


def _log_odds(run: Run, generator: Generator, loader: SplitLoader) -> dict[int, float]:
    """Return, by row, the log-probability of the chosen reply minus that of the rejected reply."""
    scorer = ConfiguredGenerator(generator.to(run.device), run.tokenizer, run.config.decode, run.config.seed)
    model, odds = loaded_model(run), dict[int, float]()
    with advising_on_memory(run, "Scoring the test pairs", model.costs), model.computing():
        for batch in filter(lambda batch: not batch.filler, loader):
            batch = move_data_to_device(batch, run.device)
            difference = scorer.score(batch) - scorer.score(replace(batch, forward=batch.rejected))
            odds.update(zip(batch.rows.tolist(), difference.tolist(), strict=True))
    return dict(sorted(pair for of_rank in ranks.gather(odds) for pair in of_rank.items()))
