"""Checks that a trained generator behaves the same after it is saved and loaded for testing.

The generator is the part of a method (a LightningModule) that produces replies. It is custom if it is not a
plain `transformers` model. The checks run it on `probe`, a small batch of validation examples.
"""

import logging

import numpy as np

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from lightning_modules.inference.generator import Generator
from lightning_modules.saving import (
    is_stock,
    passes_decoding_check,
    reopening_fault,
    training_only_parameters,
)
from lightning_modules.seq2seq import Seq2Seq
from retort.messages import as_notice
from retort_core.errors import UserError
from retort_core.plugins import is_built_in

log = logging.getLogger(__name__)


def probe_batch(data: DialogueData) -> Batch:
    """Return the first two validation examples of the first task."""
    split = data.encoded("valid")
    return split.batch(np.flatnonzero(split.examples.task == 0)[:2])


def check_before_fit(method: Seq2Seq, probe: Batch) -> None:
    generator, name = method.configure_generator(), type(method).__name__
    if not isinstance(generator, Generator):
        raise UserError(f"{name}.configure_generator must give a Generator, not {type(generator).__name__}.")
    is_custom = not is_stock(generator, probe)
    if is_custom and (fault := reopening_fault(method, probe)):
        raise UserError(
            f"Training has not started, because the generator of {name} cannot be saved and loaded again. "
            f"{fault}"
        )
    if is_custom:
        code = "" if is_built_in(type(method).__module__) else " Loading the run requires its code."
        log.info("%s has a custom generator, so the run cannot be exported.%s", name, code, extra=as_notice())
    if unused := training_only_parameters(method, probe):
        log.info(
            "%s parameters are used only in training, and not in validation, testing or chat.",
            f"{unused:,}",
            extra=as_notice(),
        )


def check_after_fit(method: Seq2Seq, probe: Batch) -> None:
    """Warn about mismatches that appear only after training has changed the weights."""
    name = type(method).__name__
    if fault := reopening_fault(method, probe):
        log.warning(
            "The saved generator of %s differs from the trained one. Testing uses the saved one. %s",
            name,
            fault,
        )
    if not passes_decoding_check(method.configure_generator(), probe):
        log.warning(
            "The generator of %s gives different probabilities in decoding and in scoring. Decoding does "
            "not call target_states or teacher_forced, so override encode, decode or logits instead.",
            name,
        )
