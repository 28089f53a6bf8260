"""Tuning kNN-Chat: one search for each validation token, and then each language's mixer."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.batch import Batch
from lightning_modules.knn.datastores import Datastores, EachBatch
from lightning_modules.training import ranks
from retrieval.datastore import Datastore
from retrieval.indexing import open_search
from retrieval.mixing import Mixer, placed
from retrieval.neighbours import Neighbours
from retrieval.retriever import Retriever
from retrieval.tuning import ValidationTokens, tune_mixer

log = logging.getLogger(__name__)


def tune_knn(
    datastores: Datastores,
    make_mixer: Callable[[], Mixer],
    each_batch: EachBatch,
    device: torch.device,
    computing: Callable[[], AbstractContextManager[Any]],
) -> None:
    """Every process calls this."""
    data, settings = datastores.data, datastores.settings
    rows = data.divided.sample("valid", settings.tune_examples, settings.tune_on)
    if not data.divided.can_choose_on(settings.tune_on):
        log.info(
            "Too few validation examples are %s to tune on, so kNN has fixed settings.", settings.tune_on
        )
        rows = rows[:0]

    def logits_of(states: Tensor) -> Tensor:
        with computing():
            return datastores.backbone.logits(states.to(device))

    def tune(language: str) -> None:
        store, mixer = Datastore(datastores.folder / language, datastores.provenance), make_mixer()
        store.refuse_own_split(data.corpus.hashes["valid"])
        is_in_language = np.array([task.response == language for task in data.examples["valid"].tasks])
        chosen = rows[is_in_language[data.examples["valid"].task[rows]]]
        retriever = Retriever(store, open_search(store, settings, device), mixer)
        parts = _searched(datastores, retriever, chosen, each_batch) if len(chosen) else []
        if ranks.rank() == 0:
            empty = [torch.empty(0, mixer.k)] * 3 + [torch.empty(0)] * 3
            *found, targets, scores, states = map(torch.cat, zip(*parts, strict=True)) if parts else empty
            validation = ValidationTokens(
                Neighbours(found[0], found[1], found[2], store),
                targets,
                scores,
                lambda some: logits_of(states[some]),
            )
            tuning = tune_mixer(placed(mixer, device), validation, store.folder, settings.tune_on)
            _announce(language, tuning, mixer.describe())
            if mixer.is_idle and settings.weight is None:
                log.info("At weight 0 the %s datastore changes no reply. knn.weight sets another.", language)

    for language in datastores.languages:  # one by one, so that memory need hold only one index
        tune(language)


def _searched(
    datastores: Datastores, retriever: Retriever, rows: np.ndarray, each_batch: EachBatch
) -> list[list[Tensor]]:
    """For each batch: its neighbours, its true tokens, their log-probabilities and its final states."""
    parts = {}

    def search(batch: Batch) -> None:
        states = datastores.states(batch)
        scores = datastores.backbone.logits(states.final).log_softmax(dim=1).gather(1, states.tokens[:, None])
        found = retriever.neighbours(states.keys)
        columns = (found.distances, found.tokens, found.entries, states.tokens, scores[:, 0], states.final)
        parts[batch.number] = [column.cpu() for column in columns]

    each_batch(search, datastores.data.batches("valid", rows))
    gathered = {number: part for share in ranks.gather_on_first(parts) for number, part in share.items()}
    return [gathered[number] for number in sorted(gathered)]


def _announce(language: str, tuning: dict[str, Any], chosen: str) -> None:
    if tuning["subset"]:
        figures = f"perplexity {tuning['model_perplexity']:.1f} to {tuning['perplexity']:.1f}"
        log.info("kNN %s: %s; %s (validation, %s).", language, chosen, figures, tuning["subset"])
