"""A method and its data from settings, for a Trainer of your own and for the fit stage."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from datamodules.datamodule import DialogueData, Sampling
from datamodules.dialogue import Corpus
from datamodules.examples import Examples
from datamodules.tokens.tokenizer import Controls
from evaluation.metric import Metric
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.starting_point import (
    earlier_run,
    starting_backbone,
    starting_shape,
    starting_tokenizer,
)
from lightning_modules.inference.exemplar_pool import ExemplarPool
from lightning_modules.model_spec import ModelSpec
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
    """Make a method and its data, for a Trainer of your own. Nothing is written to disk but downloads.

    Args:
        settings: `KEY=VALUE` words, as on the command line.
        config_dir: A folder of your own config groups and modules.

    Returns:
        The LightningModule, and its LightningDataModule. That has read the corpus already, since the
        model's vocabulary comes from it.
    """
    values = compose_config(parse_overrides(list(settings)), None if config_dir is None else Path(config_dir))
    experiment = Experiment(values)
    experiment.check_training()
    data = experiment.data()
    data.prepare_data()
    return experiment.method(data), data


def _read(values: Values) -> Corpus:
    return with_ancestry(read_corpus(values), values["model"]["pretrained"], values["model"]["revision"])


def exemplar_pool(values: Values, train: Examples, device: Any) -> ExemplarPool:
    config, target = typed_config(values), Target.named_in(values, "exemplars", ExemplarRetriever)

    def make_retriever() -> ExemplarRetriever:
        retriever: ExemplarRetriever = target()
        retriever.seed, retriever.device = config.seed, device
        return retriever

    return ExemplarPool(train, make_retriever, config.exemplars.count, config.data.leak_threshold)


class Experiment:
    def __init__(self, values: Values, device: Any = "cpu") -> None:
        self.values, self.config, self.device = values, typed_config(values), device
        self._pool: ExemplarPool | None = None

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return make_metrics(self.values)

    @cached_property
    def _target(self) -> Target:
        return Target.named_in(self.values, "model", Seq2Seq)

    @cached_property
    def _shape(self) -> Shape:
        return starting_shape(self.config.model)

    def check_training(self) -> None:
        """All that can be checked with no data and no weights."""
        method: Any = self._target.function
        if method.needs_encoder:
            self._shape.require_encoder(method.__name__)
        pretrained, run = self.config.model.pretrained, earlier_run(self.config.model)
        if pretrained and not method.takes_pretrained and not (run and needs_method(run)):
            raise UserError(
                f"{method.__name__} has a network of its own, so it cannot start from {pretrained}."
            )
        if self.config.lora.enabled and self.config.model.pretrained is None:
            raise UserError("LoRA adapts a pretrained model. Set model.pretrained, or lora=none.")
        if self.config.exemplars.train and self.config.exemplars._target_ is None:
            raise UserError("exemplars.train=true needs exemplars to train with. Add exemplars=similar.")
        method.check_settings(
            self._shape, data_before_reading(self.config, self._shape), self._target.options
        )
        check_against_model(self.config, self._shape)

    def data(self) -> DialogueData:
        config, trainer = self.config, self.config.trainer
        controls = Controls(
            config.data.labels, len(config.data.languages) > 1, will_train=trainer.max_steps != 0
        )
        return DialogueData(
            config.data,
            partial(_read, self.values),
            partial(starting_tokenizer, config.model, config.data.languages, controls=controls),
            seed=config.seed,
            sampling=Sampling(
                trainer.val_examples, trainer.val_replies, trainer.monitor_subset, config.decode.batch_size
            ),
            rewrite=self._with_exemplars if config.exemplars.train else None,
        )

    def _with_exemplars(self, data: DialogueData, split: str, examples: Examples) -> Examples:
        self._pool = self._pool or exemplar_pool(self.values, data.examples["train"], self.device)
        return self._pool.shown_in(data, split, examples)

    def method(self, data: DialogueData) -> Seq2Seq:
        """`data` must be set up."""
        config, target = self.config, self._target
        blueprint = ModelSpec(
            target.function,  # type: ignore[arg-type]
            config.optim,
            target.options,
            config.seed,
            config.trainer.gradient_clip_val,
            config.decode,
            self.metrics,
            config.lora,
        )
        torch.manual_seed(config.seed)
        method: Seq2Seq = blueprint.build(starting_backbone(config.model, data.tokenizer))
        self._shape.require_room(data.settings, method.views)
        check_against_model(config, self._shape, data.tokenizer.layout.limits)
        data.needs = method.data_needs()
        method.before_fit(data)
        if (run := earlier_run(config.model)) is not None and needs_method(run):
            problem = (
                f"model.pretrained={config.model.pretrained} has a generator of its own, so it continues "
                f"only as {run['blueprint']['method']}, with the same sizes and languages."
            )
            load_weights(method, run["state_dict"], problem)
        return method
