"""Building a method and its data from settings, either for a Retort run or for the user's own Trainer.

A method is a LightningModule that trains a dialogue model, such as HDLD. `values` holds all settings as
nested dicts. Exemplars are retrieved training examples that the model reads as earlier turns.
"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from datamodules.datamodule import DialogueData, EvaluationSettings
from datamodules.dialogue import Corpus
from datamodules.examples import Examples
from datamodules.tokens.tokenizer import ControlTokenOptions
from lightning_modules.backbones.starting_point import (
    ancestor_checkpoint,
    starting_backbone,
    starting_shape,
    starting_tokenizer,
)
from lightning_modules.inference.exemplar_pool import ExemplarPool
from lightning_modules.model_spec import ModelSpec
from lightning_modules.preference import PreferenceMethod
from lightning_modules.saving import load_weights, needs_method
from lightning_modules.seq2seq import Seq2Seq
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.preflight import check_against_model, data_before_reading
from retort.config.targets import Target, make_metrics, read_corpus
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.run.ancestry import with_ancestry
from retort_core.errors import UserError
from retrieval.exemplars import ExemplarRetriever

__all__ = ["build"]


def build(*settings: str, config_dir: str | os.PathLike[str] | None = None) -> tuple[Seq2Seq, DialogueData]:
    """Build a method and its data for your own Trainer. Nothing is written to disk, except downloads.

    Args:
        settings: `KEY=VALUE` strings, as on the command line.
        config_dir: A folder of your own config groups and modules.

    Returns:
        The LightningModule and the LightningDataModule. The corpus has already been read, because the
        model's vocabulary is built from it.
    """
    values = compose_config(parse_overrides(list(settings)), None if config_dir is None else Path(config_dir))
    check_settings(values)
    data = make_data(values)
    data.prepare_data()
    return make_method(values, data), data


def check_settings(values: Values) -> None:
    """Refuse settings with which the method cannot train, before any data or weights load."""
    config, target = typed_config(values), Target.named_in(values, "model", Seq2Seq)
    method: Any = target.function
    shape = starting_shape(config.model)  # the architecture and its limits, without the weights
    if method.needs_encoder:
        shape.require_encoder(method.__name__)
    pretrained, checkpoint = config.model.pretrained, ancestor_checkpoint(config.model)
    if pretrained and not method.takes_pretrained and not (checkpoint and needs_method(checkpoint)):
        raise UserError(f"{method.__name__} builds its own network, so it cannot start from {pretrained}.")
    if issubclass(method, PreferenceMethod) and pretrained is None:
        raise UserError(
            f"{method.__name__} needs a trained model. Set model.pretrained to a run, an export or a Hub id."
        )
    if config.lora.enabled and pretrained is None:
        raise UserError("LoRA adapts a pretrained model. Set model.pretrained, or lora=none.")
    if config.exemplars.train and config.exemplars._target_ is None:
        raise UserError("exemplars.train=true needs exemplars to train with. Add exemplars=similar.")
    if config.exemplars.train and config.data.preferences:
        raise UserError(
            "exemplars.train=true cannot be used with data.preferences, because a pair could retrieve its "
            "own context and response as an exemplar."
        )
    method.check_settings(shape, data_before_reading(config, shape), target.options)
    check_against_model(config, shape)


def make_data(values: Values, device: Any = "cpu") -> DialogueData:
    """Build the DataModule, which reads its corpus during setup. An exemplar retriever uses `device`."""
    config = typed_config(values)
    model, trainer, languages = config.model, config.trainer, config.data.languages
    controls = ControlTokenOptions(config.data.labels, len(languages) > 1, will_train=trainer.max_steps != 0)
    return DialogueData(
        config.data,
        partial(_read_for_leak_audit, values),
        partial(starting_tokenizer, model, languages, controls=controls),
        seed=config.seed,
        evaluation_settings=EvaluationSettings(
            trainer.val_examples, trainer.val_replies, trainer.monitor_subset, config.decode.batch_size
        ),
        rewrite=_ExemplarAdder(values, device) if config.exemplars.train else None,
    )


def _read_for_leak_audit(values: Values) -> Corpus:
    """Read the corpus, and attach the training data of any runs that the model is fine-tuned from.

    A test dialogue also counts as leaked if one of those runs trained on it.
    """
    return with_ancestry(read_corpus(values), values["model"]["pretrained"], values["model"]["revision"])


def make_method(values: Values, data: DialogueData) -> Seq2Seq:
    """Build the method with its starting weights. `data` must be set up."""
    config, target = typed_config(values), Target.named_in(values, "model", Seq2Seq)
    spec = ModelSpec(
        target.function,  # type: ignore[arg-type]
        config.optim,
        target.options,
        config.seed,
        config.trainer.gradient_clip_val,
        config.decode,
        make_metrics(values),
        config.lora,
    )
    torch.manual_seed(config.seed)
    backbone = starting_backbone(config.model, data.tokenizer)
    shape = backbone.shape_of(backbone.model.config)
    method: Seq2Seq = spec.build(backbone)
    # `views` are the extra inputs that the method trains on, such as the utterances after the response.
    shape.require_room(data.settings, method.views)
    check_against_model(config, shape, data.tokenizer.layout.limits)
    data.default_spec = method.batch_spec()
    method.before_fit(data)
    if (checkpoint := ancestor_checkpoint(config.model)) is not None and needs_method(checkpoint):
        problem = (
            f"model.pretrained={config.model.pretrained} has a custom generator, so it can be fine-tuned "
            f"only as {checkpoint['blueprint']['method']}, with the same sizes and languages."
        )
        load_weights(method, checkpoint["state_dict"], problem)
    return method


def exemplar_pool(values: Values, train: Examples, device: Any) -> ExemplarPool:
    """Return the pool that retrieves exemplars from `train`, with the configured retriever."""
    config, target = typed_config(values), Target.named_in(values, "exemplars", ExemplarRetriever)

    def make_retriever() -> ExemplarRetriever:
        retriever: ExemplarRetriever = target()
        retriever.seed, retriever.device = config.seed, device
        return retriever

    return ExemplarPool(train, make_retriever, config.exemplars.count, config.data.leak_threshold)


@dataclass
class _ExemplarAdder:
    """Puts exemplars before each example. The splits share one pool, because indexing it is slow."""

    values: Values
    device: Any
    pool: ExemplarPool | None = None

    def __call__(self, data: DialogueData, split: str, examples: Examples) -> Examples:
        self.pool = self.pool or exemplar_pool(self.values, data.examples["train"], self.device)
        return self.pool.add_exemplars(data, split, examples)
