"""Tuning kNN-Chat: one search for each validation token, and then each language's weighing."""

import logging
from dataclasses import asdict

import torch

from datamodules.batch import Batch
from lightning_modules import ranks
from lightning_modules.callbacks.build_index import Datastores, EachBatch
from retort_core.files import write_json
from retrieval.datastore import FORMAT, Datastore
from retrieval.indexing import open_search
from retrieval.retriever import TUNING_FILE, tune_weighing
from retrieval.search import Neighbours, Search
from retrieval.settings import KnnSettings
from retrieval.tuning import Evidence, untuned

log = logging.getLogger(__name__)


def tune_knn(datastores: Datastores, each_batch: EachBatch) -> None:
    """Every process calls this."""
    data, settings = datastores.data, datastores.settings
    stores = {
        name: Datastore(datastores.folder / name, datastores.provenance) for name in datastores.languages
    }
    for store in stores.values():
        store.refuse_own_split(data.corpus.hashes["valid"])
    if not data.divided.can_choose_on(settings.tune_on):
        ranks.on_first(lambda: _fix(stores, settings))
        return
    searches: dict[str, Search] = {}
    evidence: dict[str, dict[int, Evidence]] = {language: {} for language in stores}

    def search(batch: Batch) -> None:
        language, states = str(batch.language), datastores.states(batch)
        log_probabilities = datastores.backbone.logits(states.final).log_softmax(dim=1)
        with torch.autocast(states.keys.device.type, enabled=False):
            if language not in searches:
                searches.clear()  # batches come task by task, so memory need hold only one index
                searches[language] = open_search(stores[language], settings, states.keys.device)
            neighbours = searches[language](
                states.keys, settings.within(len(stores[language])).most_neighbours
            )
        evidence[language][batch.number] = Evidence(
            Neighbours(*(column.cpu() for column in neighbours)),
            states.tokens.cpu(),
            log_probabilities.gather(1, states.tokens[:, None])[:, 0].cpu(),
        )

    each_batch(
        search, data.batches("valid", data.divided.sample("valid", settings.tune_examples, settings.tune_on))
    )
    searches.clear()
    of_ranks = ranks.gather(evidence)
    ranks.on_first(lambda: _choose(stores, of_ranks, settings))


def _fix(stores: dict[str, Datastore], settings: KnnSettings) -> None:
    for store in stores.values():
        chosen = asdict(untuned(settings, len(store)))
        write_json(store.folder / TUNING_FILE, {"format": FORMAT, "subset": None, "chosen": chosen})
    log.info("Too few validation examples are %s to tune on, so kNN has fixed settings.", settings.tune_on)


def _choose(
    stores: dict[str, Datastore], of_ranks: list[dict[str, dict[int, Evidence]]], settings: KnnSettings
) -> None:
    for language, store in stores.items():
        parts = {number: part for of_rank in of_ranks for number, part in of_rank[language].items()}
        evidence = Evidence.join([parts[number] for number in sorted(parts)])
        tuning = tune_weighing(store.folder, evidence, settings.within(len(store)), settings.tune_on)
        chosen = ", ".join(f"{key} {value:g}" for key, value in tuning.get("chosen", {}).items())
        log.info(
            "kNN %s: %s; perplexity %.1f to %.1f (validation, %s).",
            *(
                language,
                chosen or "Meta-k",
                tuning["model_perplexity"],
                tuning["perplexity"],
                settings.tune_on,
            ),
        )
        if settings.weight is None and tuning.get("chosen", {}).get("weight") == 0:
            log.info("At weight 0 the %s datastore changes no reply. knn.weight sets another.", language)
