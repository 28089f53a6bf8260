"""DPO against its equation, and the reference model under a user's own Trainer."""

import copy
import math

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.callbacks import ModelCheckpoint

from datamodules.settings import Views
from lightning_modules.backbones.causal import Causal
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.training import chunked_loss
from retort.experiment import build
from retort_core.errors import UserError
from tests.lightning_modules.causal_setups import other_model
from tests.lightning_modules.preference_setups import (
    dpo_settings,
    padded_log_probabilities,
    plain_dpo,
    plain_margins,
    save_pairs,
)
from tests.lightning_modules.test_causal import MAMBA_2
from tests.pretend_device import DEVICE, pretend_device
from tests.small_models import quiet_trainer


@pytest.fixture(scope="module")
def built(shared_folder, causal_folders, small_run, family_settings):
    """Builds DPO and its data from a folder, or from the name of a small model."""
    pairs, folders = shared_folder("pairs", save_pairs), causal_folders | {"run": small_run.path}

    def build_dpo(model, *settings):
        if isinstance(model, str):
            model = folders.get(model) or family_settings(model).pretrained
        small = ["data.batch_size=12", "trainer.val_replies=0", "decode.max_tokens=4"]
        return build(*dpo_settings(model, pairs), *small, *settings)

    return build_dpo


def one_batch(data, split="train"):
    (batch,) = data.pairs(split)
    return batch


def perturb(method):
    """Stands in for training."""
    torch.manual_seed(1)
    for weight in method.parameters():
        weight.data += 0.05 * weight.requires_grad * torch.randn_like(weight)


@pytest.mark.parametrize(
    ("model", "setting"),
    [
        ("run", "lora=none"),
        ("run", "lora=default"),
        ("gpt2", "lora=none"),
        ("llama", "lora=default"),
        *(
            pytest.param(*case, marks=pytest.mark.release)
            for case in [
                *((family, "lora=none") for family in ("t5", "mbart-50", "llama")),
                ("gpt2", "lora=default"),
                ("gpt2", "model.gradient_checkpointing=true"),
                ("run", "model.gradient_checkpointing=true"),
            ]
        ),
    ],
)
def test_a_step_of_several_passes_has_the_equations_loss_and_gradients(built, monkeypatch, model, setting):
    method, data = built(model, setting, "model.beta=0.3", "model.nll_weight=0.7")
    whole, policy = one_batch(data), method.backbone.model
    reference = copy.deepcopy(policy)
    data.settings.device_tokens = 250
    monkeypatch.setattr(chunked_loss, "_DEFAULT_CHUNK_LOGITS", 40 * len(data.tokenizer))
    method.measure_reference(data)
    (step,) = data.train_dataloader()
    assert len(step.batches) > 1
    assert sum(method.loss_terms(batch)["dpo"].item() for batch in step.batches) == pytest.approx(
        math.log(2), abs=1e-5
    )

    perturb(method)
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    loss = sum(sum(method.loss_terms(batch).values()) for batch in step.batches)
    expected = plain_dpo(policy, reference, whole, beta=0.3, nll_weight=0.7)
    assert plain_margins(policy, reference, whole).abs().mean() > 0.1
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights), atol=1e-4, rtol=1e-3
    )


def tokens_read(method, batch):
    """Checks the log-probabilities, and gives the shape of each input that the model embedded for them."""
    model, shapes = method.backbone.model, []
    reader = model.get_encoder().embed_tokens if model.config.is_encoder_decoder else None
    with (reader or model.get_input_embeddings()).register_forward_pre_hook(
        lambda _, inputs: shapes.append(inputs[0].shape)
    ):
        found = method.pair_log_probabilities(batch)
    expected = [padded_log_probabilities(model, side) for side in (batch.forward, batch.rejected)]
    torch.testing.assert_close(list(found), expected, atol=1e-3, rtol=1e-5)
    return shapes


GPT_NEO = {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("kind", "changes", "reads"),
    [
        ("mistral", {"sliding_window": 4096}, 1),
        ("mistral", {"sliding_window": 20}, 2),
        ("falcon", {"alibi": True}, 2),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 2),
        *(
            pytest.param(*case, marks=pytest.mark.release)
            for case in [
                *((kind, {}, 1) for kind in ("qwen2", "phi", "falcon", "gpt_neox")),
                ("opt", {"word_embed_proj_dim": 8, "ffn_dim": 16, "pad_token_id": 1}, 1),
                ("gemma2", {"head_dim": 8}, 1),
                ("gemma2", {"head_dim": 8, "sliding_window": 20}, 2),
                ("gpt_neo", GPT_NEO, 1),
                ("gpt_neo", GPT_NEO | {"window_size": 20}, 2),
                ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 16, "attention_chunk_size": 20}, 2),
                ("bamba", MAMBA_2 | {"attn_layer_indices": [1]}, 2),
                *((kind, {}, 2) for kind in ("bloom", "mamba")),
            ]
        ),
    ],
)
@torch.no_grad()
def test_a_causal_model_reads_a_context_once_only_where_that_is_right(
    built, causal_folders, tmp_path, kind, changes, reads
):
    method, data = built(other_model(kind, causal_folders, tmp_path, **changes))
    batch = one_batch(data)
    shapes = tokens_read(method, batch)
    assert len(shapes) == reads and (reads == 2 or shapes == [(12, batch.pair_width)])
    assert reads == 1 or method.backbone.pair_memory_factor == 2


@torch.no_grad()
def test_an_encoder_reads_a_context_once(built):
    method, data = built("run")
    batch = one_batch(data)
    assert tokens_read(method, batch).count(batch.forward.source.ids.shape) == 1


class DoublingCausal(Causal):
    def states(self, ids, mask, cache=None):
        return 2 * super().states(ids, mask, cache)


class DoublingEncoderDecoder(EncoderDecoder):
    def target_states(self, direction):
        return 2 * super().target_states(direction)


@pytest.mark.parametrize(("model", "subclass"), [("gpt2", DoublingCausal), ("run", DoublingEncoderDecoder)])
def test_any_method_can_score_pairs_and_a_backbones_overrides_are_not_bypassed(built, model, subclass):
    stock, data = built(model)
    method, batch = Seq2Seq(subclass(stock.backbone.model, data.tokenizer), stock.optim), one_batch(data)
    with pytest.raises(UserError, match=r"Views\(rejected=True\)"):
        method.pair_log_probabilities(data.encoded("train").batch(batch.rows))
    method.views = Views(rejected=True)
    chosen, _ = method.pair_log_probabilities(batch)
    torch.testing.assert_close(chosen, method.backbone.score(batch))
    assert not torch.allclose(chosen, stock.backbone.score(batch))


@pytest.mark.parametrize("model", ["run", "gpt2"])
def test_a_pass_never_waits_for_the_device(built, model):
    method, data = built(model)
    method.measure_reference(data)
    perturb(method)
    batch = one_batch(data)
    expected = sum(method.loss_terms(batch).values()).item()
    method._figures = {}
    with pretend_device() as device:
        method, batch = method.to(DEVICE), move_data_to_device(batch, DEVICE)
        device.waits.clear()
        (loss := sum(method.loss_terms(batch).values())).backward()
        assert device.waits.total() == 0
        assert loss.item() == pytest.approx(expected)


def test_rewards_start_at_zero_in_half_precision_and_the_reference_has_no_dropout(built):
    method, data = built("gpt2", "model.dropout=0.5")
    with pytest.raises(UserError, match="measure_reference"):
        method.loss_terms(one_batch(data))
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        method.measure_reference(data)
        assert all(module.training for module in method.modules())
        method.backbone.model.eval()
        assert not method.score_pairs(one_batch(data)).chosen_reward.any()
        assert not method.eval().score_pairs(one_batch(data, "valid")).chosen_reward.any()


def test_a_users_trainer_keeps_the_first_reference_through_every_way_of_continuing(built, tmp_path):
    def fresh(*settings):
        return built("gpt2", "optim.lr=0.01", "optim.schedule=constant", "optim.warmup_steps=0", *settings)

    unbroken, data = fresh("data.batch_size=5")
    start = copy.deepcopy(unbroken.backbone.model)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    quiet_trainer(max_steps=4, callbacks=[saver], enable_checkpointing=True).fit(unbroken, data)

    resumed, data = fresh("data.batch_size=5")
    quiet_trainer(max_steps=4).fit(resumed, data, ckpt_path=tmp_path / "step=2.ckpt")
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)

    # Validation in small batches gives the equation's values for all of the pairs together.
    loaded, batch = Seq2Seq.load_from_checkpoint(tmp_path / "step=4.ckpt"), one_batch(data, "valid")
    data.settings.device_tokens, data.evaluation_settings = (
        100,
        type(data.evaluation_settings)(None, 0, "all"),
    )
    (scores,) = quiet_trainer().validate(loaded, data, verbose=False)
    margins = plain_margins(loaded.backbone.model, start, batch).detach().numpy()
    expected_loss = plain_dpo(loaded.backbone.model, start, batch, 0.1, loaded.options.nll_weight).item()
    assert scores["valid/preference_loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert scores["valid/reward_margin"] == pytest.approx(margins.mean(), rel=1e-3)
    assert scores["valid/preference_accuracy"] == pytest.approx(100 * np.mean(margins > 0))

    with pytest.raises(UserError, match="no reference log-probabilities for these pairs"):
        quiet_trainer(max_steps=5).fit(loaded, fresh("data.limit=8")[1])
    checkpoint = torch.load(tmp_path / "step=2.ckpt")
    torch.save(checkpoint | {"reference": None}, tmp_path / "stripped.ckpt")
    with pytest.raises(UserError, match="no reference log-probabilities"):
        quiet_trainer(max_steps=4).fit(*fresh(), ckpt_path=tmp_path / "stripped.ckpt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model=dpo"], "Set model.pretrained"),
        (["model=dpo", "model.beta=0"], "model.beta"),
        (["model=dpo", "model.nll_weight=-1"], "model.nll_weight"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        build(*settings)
