"""A reply's log-probability is the model's, whichever decoding settings chose the reply."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lightning_modules.settings import DecodeSettings
from tests.lightning_modules.causal_setups import built, prompts


@pytest.fixture(scope="module")
def setup(causal_folders):
    method, data = built(causal_folders["gpt2"], "data.limit=2")
    return method.backbone, data.encoded("train").batch(np.arange(2)).forward


@pytest.mark.parametrize(
    ("changes", "n"),
    [({"beams": 3}, 3), ({"beams": 4, "length_penalty": 2.0}, 2), ({}, 1), ({"temperature": 0.2}, 3)],
    ids=str,
)
@torch.no_grad()
def test_the_repetition_penalty_stays_out_of_the_log_probability(setup, changes, n):
    backbone, direction = setup
    settings = DecodeSettings(min_tokens=6, max_tokens=6, **changes)
    # A penalty below 1 rewards repetition, so that the replies surely hold penalised tokens.
    found = backbone.search(direction, replace(settings, repetition_penalty=0.2), n)
    for prompt, replies in zip(prompts(direction), found, strict=True):
        for reply in replies:
            ids = torch.tensor(reply.ids)
            logits = backbone.model(torch.cat([prompt, ids])[None]).logits[0, len(prompt) - 1 : -1]
            expected = -torch.nn.functional.cross_entropy(logits, ids, reduction="sum")
            assert reply.log_probability == pytest.approx(float(expected), abs=1e-3)
    if settings.beams > 1:
        assert all(len(set(reply.ids)) < 6 for replies in found for reply in replies)
