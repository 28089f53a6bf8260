"""The chunked loss, against `cross_entropy` on the whole logits of `transformers`."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training import memory
from tests.lightning_modules.causal_setups import built, own_logits
from tests.lightning_modules.test_accelerator import assert_trains_alike
from tests.small_models import small_setup

CHUNK_TOKENS = 16


@pytest.fixture
def small_device(monkeypatch):
    """Pretend that the device only has room for the logits of a few tokens."""
    monkeypatch.setattr(memory, "least_memory", lambda _: 1)
    monkeypatch.setattr(memory, "_MIN_TOKENS", 1)
    monkeypatch.setattr(memory, "_MIN_CHUNK_TOKENS", CHUNK_TOKENS)


def first_batch(data):
    return data.encoded("train").batch(np.arange(4))


def small_method(kind=Seq2Seq):
    backbone, data = small_setup(limit=2)
    return kind(backbone, OptimSettings(label_smoothing=0.2)), first_batch(data)


def whole_logits(model, direction):
    if not model.config.is_encoder_decoder:
        return own_logits(model, direction).float()
    inputs = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
    logits = model(direction.source.ids, direction.source.mask, decoder_input_ids=inputs).logits
    return logits[direction.target.mask].float()


def gradient(method, loss):
    trained = [weight for weight in method.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])


def recorded_chunks(backbone):
    """Return a list that gets the number of tokens in each call of the output layer."""
    sizes, logits = [], backbone.logits
    backbone.logits = lambda states: sizes.append(len(states)) or logits(states)
    return sizes


@pytest.mark.parametrize(("model", "autocast"), [("mbart", False), ("mbart", True), ("lora", False)])
def test_the_loss_and_gradients_are_those_of_the_whole_logits(small_device, causal_folders, model, autocast):
    if model == "lora":
        method, data = built(causal_folders["llama"], "lora=default", "optim.label_smoothing=0.2")
        batch = first_batch(data)
        assert any("lm_head.trainable_tokens" in name for name, _ in method.named_parameters())
    else:
        method, batch = small_method()
    forward, chunks = batch.forward, recorded_chunks(method.backbone)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found = method.loss_terms(batch)["main"]
        logits = whole_logits(method.backbone.model, forward)
        expected = cross_entropy(logits, forward.target.tokens, label_smoothing=0.2)
    tolerance = 1e-2 if autocast else 1e-5
    torch.testing.assert_close(found, expected, rtol=tolerance / 10, atol=0)
    error = gradient(method, found) - (expected_gradient := gradient(method, expected))
    assert error.norm() < tolerance * expected_gradient.norm()
    # The backward pass computes every chunk again, except the last.
    assert max(chunks) == CHUNK_TOKENS and sum(chunks) == 2 * forward.target.count - CHUNK_TOKENS


def test_each_tokens_log_probability_has_no_smoothing_and_its_own_gradient(small_device):
    method, batch = small_method()
    forward = batch.forward
    found = method.chunked_log_probabilities(method.backbone.target_states(forward), forward.target)
    logits = whole_logits(method.backbone.model, forward)
    expected = logits.log_softmax(dim=1)[range(len(logits)), forward.target.tokens]
    torch.testing.assert_close(found, expected)
    weights = torch.linspace(-1, 1, len(found))
    torch.testing.assert_close(
        gradient(method, weights @ found), gradient(method, weights @ expected), atol=1e-4, rtol=1e-4
    )


def test_a_method_may_override_the_loss_of_each_token(small_device):
    class Entropy(Seq2Seq):
        def token_losses(self, log_probabilities, gold):
            return torch.special.entr(log_probabilities.exp()).sum(dim=1)

    method, batch = small_method(Entropy)
    predictions = torch.distributions.Categorical(logits=whole_logits(method.backbone.model, batch.forward))
    torch.testing.assert_close(method.loss_terms(batch)["main"], predictions.entropy().mean())


@pytest.mark.parametrize("device_bytes", [None, 1e9], ids=["cpu", "gpu"])
def test_logits_that_fit_are_computed_only_once(monkeypatch, device_bytes):
    monkeypatch.setattr(memory, "least_memory", lambda _: device_bytes)
    monkeypatch.setattr(memory, "_MIN_CHUNK_TOKENS", CHUNK_TOKENS)
    method, batch = small_method()
    chunks = recorded_chunks(method.backbone)
    method.loss_terms(batch)["main"].backward()
    assert chunks == [batch.forward.target.count]


def test_scoring_works_in_chunks_too(monkeypatch):
    method, batch = small_method()
    backbone, target = method.backbone.eval(), batch.forward.target
    logits_per_chunk = CHUNK_TOKENS * len(backbone.tokenizer)
    monkeypatch.setattr("lightning_modules.training.chunked_loss._DEFAULT_CHUNK_LOGITS", logits_per_chunk)
    chunks = recorded_chunks(backbone)
    with torch.inference_mode():
        losses = cross_entropy(whole_logits(backbone.model, batch.forward), target.tokens, reduction="none")
        torch.testing.assert_close(backbone.score(batch), -target.row_sums(losses))
    assert max(chunks) == CHUNK_TOKENS < target.count


def test_chunks_never_make_the_host_wait_for_the_device(small_device):
    method, batch = small_method()
    assert batch.forward.target.count > CHUNK_TOKENS and assert_trains_alike(method, batch) == 0
