"""Decoding with the keys and values of earlier turns, against decoding that reads each context afresh."""

import numpy as np
import pytest
import torch

from datamodules.batch import Direction, Padded
from lightning_modules.backbones import context_cache
from lightning_modules.backbones.context_cache import ContextCache
from lightning_modules.settings import DecodeSettings
from tests.lightning_modules.causal_setups import built
from tests.marks import for_release


def chat(backbone, decode, n):
    """Return the hypotheses of five turns in four conversations, and how many tokens the model read."""
    random, tokens_read, hypotheses = np.random.default_rng(0), [], []
    contexts = [random.integers(5, 200, size=length).tolist() for length in (2, 30, 31, 50)]
    counter = backbone.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: tokens_read.append(inputs[0].numel())
    )
    for turn in range(5):
        source = Padded.of([np.array(context[:-1]) for context in contexts], 0)
        source.seeds = np.arange(4) + turn
        # A random model would never stop, so these listeners end the replies at different lengths. The last
        # conversation's replies run into decode.max_tokens instead.
        endings = [iter([True] * length + [False]) for length in (0, 1, 3, 9)]
        if n == 1:
            source.listeners = [lambda _, ending=ending: next(ending) for ending in endings]
        prefix = torch.tensor([context[-1:] for context in contexts])
        replies = backbone.search(Direction(source, source.mask, prefix, source, 1), decode, n)
        for row, (best, *others) in enumerate(replies):
            hypotheses += [best, *others]
            contexts[row] += best.ids + random.integers(5, 200, size=row % 3).tolist()  # a partner's turn
        if turn == 2:  # as when a context loses its oldest turn
            contexts[1] = contexts[1][4:]
    counter.remove()
    return hypotheses, sum(tokens_read)


@pytest.mark.parametrize("causal_folder", ["gpt2", *for_release("llama")], indirect=True)
@pytest.mark.parametrize(("sampling", "n"), [({}, 1), ({"top_k": 20}, 3), ({"beams": 2}, 1)])
def test_kept_keys_and_values_give_the_same_replies_for_less_reading(causal_folder, sampling, n, monkeypatch):
    backbone = built(causal_folder, "trainer.max_steps=0", "data.limit=2")[0].backbone
    decode = DecodeSettings(max_tokens=5, **sampling)
    expected, tokens_afresh = chat(backbone, decode, n)
    savings = []
    for most_bytes in (1 << 30, 20_000, 0):
        monkeypatch.setattr(context_cache, "_MAX_BYTES", most_bytes)
        backbone.context_cache = ContextCache()
        hypotheses, tokens = chat(backbone, decode, n)
        assert [ids for ids, _ in hypotheses] == [ids for ids, _ in expected]
        assert [score for _, score in hypotheses] == pytest.approx([score for _, score in expected], abs=1e-4)
        savings.append(1 - tokens / tokens_afresh)
    assert savings[0] > 0.25 and savings[2] < 0.05, savings
