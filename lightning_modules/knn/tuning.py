"""Tuning of kNN-Chat's mixer for each language, on the validation split.

A mixer combines the model's logits with the neighbours that are retrieved from a datastore. Tuning chooses
its hyperparameters, such as k, the interpolation weight and the temperature. The neighbours of each
validation token are retrieved once, and reused for every value that is tried.
"""

import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_modules.knn.generator import Retriever
from lightning_modules.knn.key_encoder import KeyEncoder
from lightning_modules.training import ranks
from retort_core.errors import UserError
from retrieval.datastore import Datastore
from retrieval.indexing import open_search
from retrieval.mixing import Mixer, mixed, placed
from retrieval.neighbours import Neighbours
from retrieval.tuning import ValidationTokens

log = logging.getLogger(__name__)

TUNING_FORMAT = 1  # the version of a saved `Tuning`
# The keys that Retort adds to a `Tuning`. A mixer's `tune` must not return them.
_RESERVED_KEYS = ("format", "subset", "tokens", "model_perplexity", "perplexity")

Tuning = dict[str, Any]  # a mixer's chosen values and their validation scores; the argument of `Mixer.load`


def tune_knn(folder: Path, encoder: KeyEncoder, make_mixer: Callable[[], Mixer]) -> dict[str, Tuning]:
    """Tune a mixer for each language's datastore in `folder`.

    Every process calls this and gets the results.
    """
    data, settings = encoder.data, encoder.settings
    valid = data.examples["valid"]
    rows = data.divided.sample("valid", settings.tune_examples, settings.tune_on)
    if not data.divided.can_choose_on(settings.tune_on):
        log.info(
            "There are too few %s validation examples to tune kNN on, so kNN uses fixed settings.",
            settings.tune_on,
            extra={"notice": ""},  # shown once per command
        )
        rows = rows[:0]
    languages = np.array([task.response for task in valid.tasks])[valid.task[rows]]
    # Tune one language at a time, so that only one index needs to be in memory.
    return {
        language: _tune_language(folder / language, encoder, make_mixer(), rows[languages == language])
        for language in encoder.languages
    }


def _tune_language(folder: Path, encoder: KeyEncoder, mixer: Mixer, rows: np.ndarray) -> Tuning:
    settings, store = encoder.settings, Datastore(folder, encoder.provenance)
    store.refuse_own_split(encoder.data.corpus.hashes["valid"])
    retriever = Retriever(store, open_search(store, settings, encoder.device), mixer)
    parts = _search_validation(encoder, retriever, rows) if len(rows) else []

    def tune() -> Tuning:
        empty = [torch.empty(0, mixer.k)] * 3 + [torch.empty(0)] * 3
        distances, tokens, entries, targets, log_probabilities, states = (
            map(torch.cat, zip(*parts, strict=True)) if parts else empty
        )
        neighbours = Neighbours(distances, tokens, entries, store)
        validation = ValidationTokens(
            neighbours, targets, log_probabilities, lambda indices: encoder.logits(states[indices])
        )
        tuning = _tune_mixer(placed(mixer, encoder.device), validation, settings.tune_on)
        if tuning["subset"]:  # None if there were no validation tokens
            comparison = f"{tuning['model_perplexity']:.1f} without kNN, {tuning['perplexity']:.1f} with it"
            log.info(
                "Tuned kNN for %s: %s. Validation perplexity: %s (%s examples).",
                folder.name,
                mixer.describe(),
                comparison,
                tuning["subset"],
            )
        if mixer.is_idle and settings.weight is None:
            log.info(
                "Tuning chose weight 0, so the %s datastore does not affect any reply. Set knn.weight to "
                "override this.",
                folder.name,
            )
        return tuning

    return ranks.on_first(tune)


def _search_validation(encoder: KeyEncoder, retriever: Retriever, rows: np.ndarray) -> list[list[Tensor]]:
    """Retrieve the neighbours of each validation token.

    Returns:
        On rank 0, six tensors per batch: the three of `Neighbours`, the gold tokens, the gold tokens'
        log-probabilities, and the final hidden states. On other ranks, an empty list.
    """
    parts = {}
    for batch, states in encoder.batches_with_states(encoder.data.batches("valid", rows), "Tuning kNN"):
        scores = encoder.logits(states.final).log_softmax(dim=1).gather(1, states.tokens[:, None])
        neighbours = retriever.neighbours(states.keys)
        columns = (
            neighbours.distances,
            neighbours.tokens,
            neighbours.entries,
            states.tokens,
            scores[:, 0],
            states.final,
        )
        parts[batch.number] = [column.cpu() for column in columns]
    gathered = {number: part for share in ranks.gather_on_first(parts) for number, part in share.items()}
    return [gathered[number] for number in sorted(gathered)]


def _tune_mixer(mixer: Mixer, validation: ValidationTokens, subset: str) -> Tuning:
    """Tune the mixer, and measure its validation perplexity.

    The tuned values go through JSON first, so that the mixer behaves as it will when they are reloaded.
    """
    tuned, rule = mixer.tune(validation), f"{type(mixer).__name__}.tune must return a JSON-serialisable dict"
    if not isinstance(tuned, dict) or tuned.keys() & _RESERVED_KEYS:
        raise UserError(f"{rule} without the reserved keys {', '.join(_RESERVED_KEYS)}.")
    try:
        tuning = json.loads(json.dumps({"format": TUNING_FORMAT, "subset": None, **tuned}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UserError(f"{rule}: {error}.") from error
    mixer.load(tuning)
    if not len(validation):
        return tuning

    def mix(logits: Tensor, neighbours: Neighbours) -> Tensor:
        return mixed(placed(mixer, logits.device), logits, neighbours.nearest(mixer.k))

    if math.isnan(perplexity := validation.perplexity(mix)):
        raise UserError(f"{type(mixer).__name__}.mix returns NaN on the validation tokens.")
    scores = {"subset": subset, "tokens": len(validation), "perplexity": perplexity}
    return tuning | scores | {"model_perplexity": validation.model_perplexity()}
