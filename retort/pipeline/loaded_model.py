"""A run's trained model on the run's device, shared by the run's systems and stages."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from datamodules.batching import PassCosts
from datamodules.datamodule import BatchSpec, DialogueData, EvaluationSettings
from lightning_modules.backbones.lora import has_adapters
from lightning_modules.backbones.starting_point import starting_shape
from lightning_modules.inference.generator import Generator
from lightning_modules.knn.generator import keyed
from lightning_modules.saving import load_backbone, load_exported_backbone, load_method
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.training.memory import inference_costs
from retort.config.preflight import check_against_model
from retort.config.targets import Target
from retort.run.exports import ExportFolder
from retort.run.folder import RunFolder
from retort.run.run import Run
from retort_core.files import file_hash
from retort_core.onednn import fastest_linears, keep_packed_weights
from retrieval.datastore import Provenance

_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class LoadedModel:
    """The generator, loaded from best.ckpt or from an export.

    The generator is the network that produces replies. The method (the LightningModule that trained it) may
    have other modules too. Loading a custom generator imports user code, so it needs --config-dir.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.device = run, torch.device(run.device)
        self.generator: Generator
        self.modules: torch.nn.Module  # the generator, or the whole method if the generator is custom
        if isinstance(run.folder, ExportFolder):
            self._load_export(run.folder)
        else:
            self._load_checkpoint(run.folder)
        # Cache copies of the weights in oneDNN's layout, unless merging LoRA adapters may change the weights.
        if not run.has_own_generator and not has_adapters(self.modules):
            keep_packed_weights(self.modules)
        self.modules.to(self.device)
        self.generator.to(self.device)

    def _load_checkpoint(self, folder: RunFolder) -> None:
        run, self.weights_file = self.run, folder.best_checkpoint
        # `shape` describes the architecture and its limits, without the weights.
        self.shape = starting_shape(replace(run.config.model, pretrained=str(folder.path), revision=None))
        check_against_model(run.config, self.shape, run.tokenizer.layout.limits)
        if run.has_own_generator:
            method = load_method(self.weights_file, Target.named_in(run.values, "model", Seq2Seq).function)  # type: ignore[arg-type]
            self.modules, self.generator = method.eval(), method.configure_generator().eval()
        else:
            self.modules = self.generator = load_backbone(self.weights_file, run.tokenizer)

    def _load_export(self, folder: ExportFolder) -> None:
        run, self.weights_file = self.run, folder.weights
        backbone = load_exported_backbone(folder.weights.parent, run.tokenizer)
        self.modules = self.generator = backbone
        self.shape = backbone.shape_of(backbone.model.config)
        check_against_model(run.config, self.shape, run.tokenizer.layout.limits)

    @cached_property
    def costs(self) -> PassCosts:
        """The estimated costs of a forward pass on this device, which determine the batch sizes."""
        return inference_costs(self.device, self.generator, self.modules)

    @cached_property
    def data(self) -> DialogueData:
        """The run's splits as batches, for teacher forcing."""
        run = self.run
        data = DialogueData.of(
            run.corpus, run.tokenizer, run.config.data, run.config.seed, EvaluationSettings()
        )
        data.default_spec = BatchSpec(costs=self.costs, device=self.device)
        return data

    @cached_property
    def provenance(self) -> Provenance:
        """The weights, tokenizer and layer that kNN keys come from. A datastore must match them."""
        run = self.run
        weights = file_hash(self.weights_file)
        _, key_layer = keyed(self.generator, run.config.knn.key_layer)
        return Provenance(weights, run.tokenizer.fingerprint, key_layer)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Run the block without gradients, in the run's precision, with the fastest linear layers."""
        with (
            torch.no_grad(),
            computing_in(self.run.precision, self.device),
            fastest_linears(self.modules, self.device),
        ):
            yield


def loaded_model(run: Run) -> LoadedModel:
    """Return the run's model, which is loaded on first use."""
    return run.cached(LoadedModel)


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return the autocast context of this precision, for work outside a Trainer."""
    if precision not in _HALF_TYPES:
        return nullcontext()
    # As in Lightning, a CPU uses bfloat16 for both half precisions.
    return torch.autocast(device.type, torch.bfloat16 if device.type == "cpu" else _HALF_TYPES[precision])
