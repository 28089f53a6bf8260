from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from lightning_modules.callbacks import BuildIndex
from lightning_modules.inference.generator import ConfiguredGenerator
from lightning_modules.knn.generator import KnnGenerator
from lightning_modules.knn.key_encoder import KeyEncoder
from lightning_modules.knn.tuning import tune_knn
from lightning_modules.settings import DecodeSettings
from retort_core.errors import UserError
from retrieval import transforms
from retrieval.datastore import Datastore, Provenance
from retrieval.interpolation import Interpolation, InterpolationOptions
from retrieval.meta_k import MetaK, MetaKOptions
from retrieval.settings import KnnSettings
from tests.planted import CLOSE_RESPONSE, NEAR_COPY, REWORDED, SAME_RESPONSE, planted_corpus
from tests.small_models import data_module, small_setup

PROVENANCE = Provenance("weights", "tokenizer", "final")
CPU = torch.device("cpu")
PLAIN = KnnSettings(key_layer="final", transform="none")


def encoder(backbone, data, settings):
    return KeyEncoder(backbone.eval(), data, settings, PROVENANCE, CPU, nullcontext)


def build(folder, backbone, data, settings):
    BuildIndex(folder, settings).store_keys(encoder(backbone, data, settings))
    BuildIndex(folder, settings).index_keys(encoder(backbone, data, settings))


def interpolation(**values):
    return Interpolation(InterpolationOptions(**values))


def tune(folder, backbone, data, settings, make_mixer=interpolation):
    return tune_knn(folder, encoder(backbone, data, settings), make_mixer)["en"]


def knn_chat(folder, backbone, data, settings, decode):
    mixers = {
        task.response: interpolation(k=1, weight=1, temperature=1) for task in data.settings.parsed_tasks
    }
    generator = KnnGenerator.over_stores(backbone, folder, PROVENANCE, settings, mixers)
    return ConfiguredGenerator(generator, data.tokenizer, decode)


@pytest.mark.parametrize(
    ("family", "key_layer", "transform", "beams"),
    [
        ("scratch", "final", "learned", 1),
        ("scratch", "feed_forward", "standardise", 3),
        pytest.param("bart", "final", "none", 1, marks=pytest.mark.release),
        ("mbart-50", "auto", "learned", 1),
        ("mt5", "feed_forward", "none", 1),
    ],
)
def test_weight_one_reproduces_training_replies(
    family_settings, tmp_path, family, key_layer, transform, beams
):
    tasks = ["en-en", "en-it"] if family != "mt5" else ["en-en"]
    sizes = {"source_tokens": 40, "utterance_tokens": 35}
    backbone, data = small_setup(family_settings(family), limit=4, tasks=tasks, **sizes)
    settings = KnnSettings(index="exact", key_dtype="float32", key_layer=key_layer, transform=transform)
    build(tmp_path, backbone, data, settings)
    chat = knn_chat(tmp_path, backbone, data, settings, DecodeSettings(beams=beams))
    checked = 0
    for batch in data.contexts("train"):
        sources = [tuple(row) for row in batch.forward.source.ids.tolist()]
        for row, source, reply in zip(batch.rows, sources, chat.reply(batch), strict=True):
            if sources.count(source) == 1:
                assert reply == data.examples["train"].response(row)
                checked += 1
    assert checked > 0.8 * len(data.examples["train"])


@pytest.fixture(scope="module")
def stores(half_trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("données")
    build(folder, *half_trained, PLAIN)
    return folder


def test_each_language_stores_exactly_its_response_tokens(half_trained, stores):
    _, data = half_trained
    examples = data.examples["train"]
    for number, (task, rows) in enumerate(examples.rows_by_task().items()):
        encoded = data.tokenizer.encode([examples.response(row) for row in rows])
        expected = Counter(
            (number, examples.dialogue[row], examples.turn[row], position, token)
            for row, ids in zip(rows, encoded, strict=True)
            for position, token in enumerate([*ids, data.tokenizer.layout.eos])
        )
        store = Datastore(stores / task.response)
        assert Counter(map(tuple, np.column_stack([store.origins, store.tokens]))) == expected


def test_a_key_is_the_decoders_final_state_with_every_label_shown(half_trained, stores):
    backbone, data = half_trained
    store, direction = Datastore(stores / "en"), data.encoded("train").batch(np.array([2])).forward
    inputs = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
    with torch.no_grad():
        expected = backbone.model.model(direction.source.ids, decoder_input_ids=inputs).last_hidden_state[0]
    stored = store.keys[(store.origins[:, :3] == [0, 0, 3]).all(axis=1)]
    np.testing.assert_allclose(stored, expected, atol=5e-3)


def test_tuning_sees_novel_tokens_and_scores_them_as_the_model_does(half_trained, stores):
    backbone, data = half_trained
    tuning = tune(stores, backbone, data, PLAIN)
    novel = data.divided.in_subset("valid", "novel")
    direction = (
        data.encoded("valid").batch(np.flatnonzero(novel & (data.examples["valid"].task == 0))).forward
    )
    with torch.no_grad():
        logits = backbone.logits(backbone.target_states(direction))
    assert not novel.all() and (tuning["subset"], tuning["tokens"]) == ("novel", len(logits))
    nll = torch.nn.functional.cross_entropy(logits, direction.target.tokens)
    assert tuning["model_perplexity"] == pytest.approx(float(nll.exp()), rel=1e-4)
    assert tuning["perplexity"] < tuning["model_perplexity"]


@pytest.mark.parametrize(
    ("subset", "make_mixer", "expected"),
    [
        ("clean", interpolation, (16, 0.2, 10)),
        ("novel", lambda: interpolation(weight=0), (16, 0, 10)),
        ("novel", lambda: MetaK(MetaKOptions(4)), (4, 0.2, 10)),
    ],
)
def test_too_few_examples_give_fixed_settings_and_no_copy_is_tuned_on(
    half_trained, stores, subset, make_mixer, expected
):
    backbone, data = half_trained
    corpus = replace(data.corpus, leaked={"valid": list(range(23))})
    data = data_module(corpus, data.tokenizer, data.settings)
    mixer = make_mixer()
    mixer.load(tune(stores, backbone, data, replace(PLAIN, tune_on=subset), make_mixer))
    chosen = getattr(mixer, "plain", mixer)
    assert (chosen.k, chosen.weight, chosen.temperature) == expected


def test_tuning_on_the_stores_own_split_is_refused(half_trained, stores):
    backbone, data = half_trained
    corpus = replace(data.corpus, splits=data.corpus.splits | {"valid": data.corpus.splits["train"]})
    with pytest.raises(UserError, match="would find itself"):
        tune(stores, backbone, data_module(corpus, data.tokenizer, data.settings), KnnSettings())


def test_a_store_takes_a_nested_sample_of_dialogues_and_only_the_named_tasks(half_trained, tmp_path):
    def stored(**settings):
        build(
            folder := tmp_path / str(settings["dialogues"]),
            *half_trained,
            replace(PLAIN, index="exact", **settings),
        )
        return {path.name: set(Datastore(path).origins[:, 1]) for path in folder.iterdir()}

    few, more = stored(dialogues=3), stored(dialogues=9, tasks=["en-de"])
    assert few["en"] == few["de"] != {0, 1, 2} and len(few["de"]) == 3
    assert list(more) == ["de"] and len(more["de"]) == 9 and few["de"] < more["de"]


def test_no_copy_of_a_response_or_of_its_dialogue_is_a_neighbour_while_a_transform_is_learnt(
    tmp_path, monkeypatch
):
    backbone, data = small_setup(corpus=planted_corpus())
    build(tmp_path / "plain", backbone, data, replace(PLAIN, index="exact"))
    (_, dialogues, turns, _), steps, gradient = (
        Datastore(tmp_path / "plain" / "en").origins.T,
        [],
        transforms._gradient,
    )

    def watched(weight, queries, candidates, agree, apart):
        # Whatever a pair that is kept apart holds, it must not move the weights.
        slope = gradient(weight, queries, candidates, agree, apart)
        assert slope.any() and torch.equal(slope, gradient(weight, queries, candidates, agree ^ apart, apart))
        steps.append(apart.numpy())
        return slope

    monkeypatch.setattr(transforms, "_gradient", watched)
    build(tmp_path / "learnt", backbone, data, KnnSettings(index="exact"))
    seen = set()
    for (queries, candidates), apart in zip(transforms.draws(len(turns), len(steps), 0), steps, strict=True):
        is_planted = (dialogues[queries] == 0) & (turns[queries] == 1)
        allowed = candidates[~apart[is_planted].all(axis=0)]
        seen |= set(zip(dialogues[allowed], turns[allowed], strict=True))
    assert not {dialogue for dialogue, _ in seen} & {0, NEAR_COPY, REWORDED}
    assert (SAME_RESPONSE, 1) not in seen and {(SAME_RESPONSE, 2), (CLOSE_RESPONSE, 2), (9, 1)} <= seen
