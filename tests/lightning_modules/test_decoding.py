from collections import Counter

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from lightning_modules.inference.seeding import seeded
from lightning_modules.settings import DecodeSettings
from retrieval.mixing import interpolate
from retrieval.neighbours import Neighbours
from tests.marks import for_release
from tests.small_models import FAMILIES

USUAL = ("scratch", "mbart-50", "t5")  # The other families decode as one of these does.


def generate(backbone, direction, settings, mixer=None):
    return [best.ids for (best,) in backbone.search(direction, settings, 1, mixer)]


def by_transformers(backbone, direction, settings, n=1):
    layout, model = backbone.layout, backbone.model
    config = GenerationConfig(
        num_beams=settings.beams,
        num_return_sequences=n,
        max_new_tokens=settings.max_tokens,
        min_new_tokens=settings.min_tokens,
        no_repeat_ngram_size=settings.no_repeat_ngram,
        length_penalty=settings.length_penalty if settings.beams > 1 else None,
        eos_token_id=layout.eos,
        pad_token_id=layout.pad,
        decoder_start_token_id=direction.prefix[:, 0].tolist(),
    )
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        rows = model.generate(
            direction.source.ids,
            attention_mask=direction.source.mask.long(),
            decoder_input_ids=direction.prefix,
            generation_config=config,
        )
    finally:
        model.generation_config = own
    rows = rows[:, direction.prefix.shape[1] :].tolist()
    return [row[: row.index(layout.eos)] if layout.eos in row else row for row in rows]


def always_suggesting(token, weight):
    def mixer(logits, keys):
        ones = torch.ones(len(keys), 1)
        return interpolate(logits, Neighbours(ones, ones.long() * token, ones.long()), weight, 1.0)

    return mixer


def spread_batch(data, rows):
    split = data.encoded("valid")
    return split.batch(np.linspace(0, len(split.examples) - 1, rows).astype(int)).forward


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", [*USUAL, *for_release(*sorted(set(FAMILIES) - set(USUAL)))])
def test_each_family_decodes_as_transformers_does_without_its_generation_config(family_setup, family, beams):
    backbone, data = family_setup(family)
    direction, settings = spread_batch(data, 4), DecodeSettings(beams=beams, max_tokens=5)
    ours = generate(backbone, direction, settings)
    assert ours == by_transformers(backbone, direction, settings)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"min_tokens": 4, "no_repeat_ngram": 2},
        {"beams": 2},
        {"beams": 5},
        {"beams": 4, "length_penalty": 0.0},
        {"beams": 4, "length_penalty": 2.0, "min_tokens": 4, "no_repeat_ngram": 2},
        {"beams": 3, "max_tokens": 8},
    ],
    ids=str,
)
def test_weight_zero_equals_transformers_generate(half_trained, changes):
    backbone, data = half_trained
    direction, settings = spread_batch(data, 48), DecodeSettings(**{"max_tokens": 16} | changes)
    ours = generate(backbone, direction, settings, always_suggesting(300, 0.0))
    assert ours == by_transformers(backbone, direction, settings)
    assert len({len(reply) for reply in ours}) > 1, "the replies should end at different steps"


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("weight", [0.9, 1.0])
def test_a_neighbour_cannot_bring_back_a_banned_token(half_trained, beams, weight):
    backbone, data = half_trained
    direction = spread_batch(data, 4)

    def replies(token, **rules):
        settings = DecodeSettings(beams=beams, max_tokens=6, length_penalty=0.0, **rules)
        return generate(backbone, direction, settings, always_suggesting(token, weight))

    assert replies(backbone.layout.eos) == [[]] * 4
    assert {len(reply) for reply in replies(backbone.layout.eos, min_tokens=3)} == {3}
    assert replies(300, min_tokens=6) == [[300] * 6] * 4
    assert [reply.count(300) for reply in replies(300, min_tokens=6, no_repeat_ngram=1)] == [1] * 4


def test_sampling_draws_from_the_mixture(half_trained):
    backbone, data = half_trained
    direction = data.encoded("valid").batch(np.zeros(2000, int)).forward
    settings = DecodeSettings(temperature=1.0, max_tokens=1, min_tokens=1)

    def draws(seed):
        with seeded(torch.device("cpu"), seed):
            return generate(backbone, direction, settings, always_suggesting(300, 0.3))

    with torch.no_grad():
        expected = 0.7 * backbone.logits(backbone.target_states(direction)[:1])[0].softmax(0)
    expected[300] += 0.3
    counts = Counter(token for (token,) in draws(0))
    for token in expected.topk(4).indices.tolist():
        assert counts[token] / 2000 == pytest.approx(float(expected[token]), abs=0.035)
    assert draws(0) == draws(0) != draws(1)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}])
def test_sampling_from_one_token_is_greedy(half_trained, narrow):
    backbone, data = half_trained
    direction = spread_batch(data, 8)
    sampled, greedy = (
        generate(backbone, direction, DecodeSettings(max_tokens=12, **changes)) for changes in (narrow, {})
    )
    assert sampled == greedy


@pytest.mark.parametrize("beams", [1, 3])
def test_a_wide_models_shortcuts_change_no_token_or_logit(half_trained, monkeypatch, beams):
    backbone, data = half_trained
    forward = data.encoded("test").batch(np.arange(60)).forward
    assert forward.source.ids.numel() > 2048
    results = []

    def recording(logits, keys):
        results[-1].append(logits.sort(dim=0).values)  # rounding may swap two beams
        return logits

    for least_width in (10_000, 1):
        monkeypatch.setattr(
            "lightning_modules.backbones.encoder_decoder._LEAST_WIDTH_TO_SKIP_PADDING", least_width
        )
        results.append([])
        replies = generate(backbone, forward, DecodeSettings(beams=beams), recording)
        results[-1].append(replies)
    assert results[0].pop() == results[1].pop()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("beams", "n"), [(4, 4), (5, 2), (1, 3)])
def test_the_n_best_are_those_of_transformers(half_trained, beams, n):
    backbone, data = half_trained
    direction = spread_batch(data, 24)
    found = backbone.search(direction, DecodeSettings(beams=beams, max_tokens=16), n)
    expected = by_transformers(backbone, direction, DecodeSettings(beams=max(beams, n), max_tokens=16), n)
    assert [reply.ids for own in found for reply in own] == expected


@pytest.mark.parametrize(
    "changes", [{"beams": 3, "min_tokens": 2}, {"top_k": 5, "temperature": 0.7}], ids=str
)
@torch.no_grad()
def test_a_candidates_log_probability_is_the_models_own(half_trained, changes):
    backbone, data = half_trained
    direction, settings = spread_batch(data, 6), DecodeSettings(max_tokens=9, **changes)
    with seeded(torch.device("cpu"), 0):
        found = backbone.search(direction, settings, 3)
    assert {len(own) for own in found} == {3}
    assert {len(reply.ids) == 9 for own in found for reply in own} == {True, False}
    for row, own in enumerate(found):
        source = direction.source[row : row + 1]
        for reply in own:
            ids = torch.tensor([*direction.prefix[row], *[*reply.ids, backbone.layout.eos][:9]])
            logits = backbone.model(source.ids, source.mask, decoder_input_ids=ids[None, :-1]).logits[0]
            expected = -torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
            assert reply.log_probability == pytest.approx(float(expected), abs=1e-3)
