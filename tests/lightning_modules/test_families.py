from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.mbart.modeling_mbart import shift_tokens_right

from lightning_modules.backbones.starting_point import starting_backbone, starting_config, starting_tokenizer
from lightning_modules.model_spec import ModelSpec
from lightning_modules.saving import generator_checkpoint, load_backbone, load_method
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training.checkpoint_files import read_checkpoint, write_checkpoint
from retort_core.errors import UserError
from tests.marks import for_release
from tests.small_models import FAMILIES, small_model_settings

PRETRAINED = FAMILIES[1:]


def mixed_batch(data):
    """Two examples of each task, so that the rows differ in language and length."""
    return data.encoded("train").batch(np.array([0, 3, -1, -2])).forward


def save_backbone(path, setup, step):
    backbone, data = setup
    method, probe = (
        ModelSpec(Seq2Seq, OptimSettings()).build(backbone),
        data.encoded("train").batch(np.arange(2)),
    )
    write_checkpoint(path, generator_checkpoint(method, probe, step))


def stock_logits(model, direction):
    inputs = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
    logits = model(direction.source.ids, direction.source.mask, decoder_input_ids=inputs).logits
    return logits[:, direction.prefix.shape[1] - 1 :][direction.target.mask]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_equal_the_models_own_forward(family_setup, family):
    backbone, data = family_setup(family)
    direction = mixed_batch(data)
    ours = backbone.logits(backbone.target_states(direction))
    torch.testing.assert_close(ours, stock_logits(backbone.model, direction))


@pytest.mark.parametrize("family", ["scratch", "bart", "t5", "mt5"])
def test_skipping_padding_changes_no_logit_gradient_or_key(family_setup, family, monkeypatch):
    backbone, data = family_setup(family)
    direction, results, rows = mixed_batch(data), [], []
    last = [module for module in backbone.decoder.modules() if isinstance(module, torch.nn.Linear)][-1]
    for least_width in (10_000, 1):
        monkeypatch.setattr(
            "lightning_modules.backbones.encoder_decoder._LEAST_WIDTH_TO_SKIP_PADDING", least_width
        )
        counter = last.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0][..., 0].numel()))
        with counter, backbone.recording_keys("feed_forward") as keys:
            logits = backbone.logits(backbone.target_states(direction))
        gradients = torch.autograd.grad(logits.logsumexp(dim=1).mean(), list(backbone.parameters()))
        real = direction.target.mask
        results.append((logits, gradients, keys[0][:, -real.shape[1] :][real]))
    torch.testing.assert_close(*results)
    assert rows[0] - rows[1] == (~real).sum() > 0
    # Without the output layer's share too, the optimiser gets a dense gradient.
    backbone.encode(direction.source).sum().backward()
    assert not backbone.token_embeddings().grad.is_sparse
    backbone.zero_grad()


@pytest.mark.parametrize("family", PRETRAINED)
@torch.no_grad()
def test_adding_tokens_keeps_the_pretrained_logits(family_setup, family_settings, family):
    backbone, data = family_setup(family)
    original = AutoModelForSeq2SeqLM.from_pretrained(family_settings(family).pretrained)
    ids, known = torch.tensor([[10, 11, 12, 13]]), data.tokenizer.layout.first_new_id
    assert len(data.tokenizer) > known
    ours, theirs = (model(ids, decoder_input_ids=ids).logits for model in (backbone.model, original))
    torch.testing.assert_close(ours[..., :known], theirs[..., :known])
    assert ours.shape[-1] >= len(data.tokenizer)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_checkpoint_and_an_export_give_the_same_logits_and_ties(family_setup, family, tmp_path):
    backbone, data = family_setup(family)
    save_backbone(tmp_path / "best.ckpt", (backbone, data), step=1)
    reloaded = load_backbone(tmp_path / "best.ckpt", data.tokenizer).model
    rebuilt = load_method(tmp_path / "best.ckpt", Seq2Seq).backbone.model.eval()
    reloaded.save_pretrained(tmp_path / "plain")
    exported = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "plain")
    direction = mixed_batch(data)
    expected = stock_logits(backbone.model, direction)
    for model in (backbone.model, reloaded, rebuilt, exported):
        torch.testing.assert_close(stock_logits(model, direction), expected)
        tied = model.lm_head.weight is model.get_input_embeddings().weight
        assert tied == (family not in ("mt5", "t5-unscaled"))


def test_mbart_keeps_its_real_language_codes(family_settings):
    settings = family_settings("mbart-cc25")
    layout = starting_tokenizer(settings, ["de", "en", "it", "sw", "zh"], []).layout
    tags, theirs = dict(layout.language_tags), AutoTokenizer.from_pretrained(settings.pretrained)
    assert layout.first_new_id == len(theirs) <= tags.pop("sw")
    codes = {"de": "de_DE", "en": "en_XX", "it": "it_IT", "zh": "zh_CN"}
    assert tags == {language: theirs.get_vocab()[code] for language, code in codes.items()}


@pytest.mark.parametrize("family", ["mbart-cc25", "mbart-50"])
def test_mbarts_decoder_input_is_that_of_transformers_row_by_row(family_setup, family_settings, family):
    _, data = family_setup(family)
    rows = np.array([0, -1])
    generation = data.encoded("train").batch(rows).forward
    training = data.encoded("train").training_batch(rows, np.zeros((2, 3), bool)).forward
    assert torch.equal(training.prefix, generation.prefix)
    theirs = AutoTokenizer.from_pretrained(family_settings(family).pretrained)
    for row, (example, code) in enumerate(zip(rows, ["de_DE", "en_XX"], strict=True)):
        theirs.tgt_lang = code
        labels = theirs(text_target=data.examples["train"].response(example), return_tensors="pt").input_ids
        expected = shift_tokens_right(labels, theirs.pad_token_id)[0].tolist()
        ours = [*training.prefix[row].tolist(), *training.target.ids[row][training.target.mask[row]].tolist()]
        assert ours[: len(expected)] == expected and len(ours) - len(expected) <= 1


@pytest.mark.parametrize("family", FAMILIES)
def test_text_never_becomes_a_control_id(family_setup, family):
    tokenizer = family_setup(family)[1].tokenizer
    layout = tokenizer.layout
    control = {layout.pad, layout.eos, *layout.source_start, *layout.language_tags.values()}
    control |= {token for tokens in layout.labels.values() for token in tokens}
    typed = ["</s>", "<s>", "<pad>", "en_XX", "de_DE", "<language:en>", "<act:question>", "<mask>"]
    texts = [form.format(word) for word in typed for form in ("{}", "say {} now", "a{}b", "control token {}")]
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert ids and not control & set(ids), text
        if "t5" not in family:  # whose vocabulary has no "<"
            assert tokenizer.decode([ids]) == [text]


@pytest.mark.parametrize("family", PRETRAINED[:4])
def test_ordinary_text_gets_the_pretrained_tokenizers_ids(family_setup, family_settings, family):
    texts = ["Wie geht's dir, Jürgen?", "你好，世界。", "It costs $ 5 ."]
    theirs = AutoTokenizer.from_pretrained(family_settings(family).pretrained)
    assert (
        family_setup(family)[1].tokenizer.encode(texts) == theirs(texts, add_special_tokens=False).input_ids
    )


def test_a_scratch_tokenizer_spells_unseen_text(family_setup):
    tokenizer, text = family_setup("scratch")[1].tokenizer, "Żółć 🦜 <0x41> 龘!"
    assert tokenizer.decode(tokenizer.encode([text])) == [text]


@pytest.mark.parametrize("family", ["scratch", *for_release("t5")])
def test_gradient_checkpointing_changes_no_gradient(family_setup, family_settings, family, monkeypatch):
    monkeypatch.setattr("lightning_modules.backbones.encoder_decoder._LEAST_WIDTH_TO_SKIP_PADDING", 1)
    gradients = []
    _, data = family_setup(family)
    for switch in (False, True):
        torch.manual_seed(0)
        settings = replace(family_settings(family), gradient_checkpointing=switch)
        backbone = starting_backbone(settings, data.tokenizer)
        assert backbone.model.is_gradient_checkpointing == switch
        backbone.logits(backbone.target_states(mixed_batch(data))).logsumexp(1).sum().backward()
        gradients.append([parameter.grad for parameter in backbone.parameters()])
    torch.testing.assert_close(*gradients)


def test_a_model_that_cannot_be_used_is_named(tmp_path, family_settings):
    with pytest.raises(UserError, match=r"model\.pretrained=.*absent"):
        starting_config(small_model_settings(tmp_path / "absent"))
    for kind in ("vit", "pegasus"):
        AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
        with pytest.raises(UserError, match=f"{kind} model"):
            starting_config(small_model_settings(tmp_path / kind))
    starting_config(family_settings("mbart-cc25")).save_pretrained(tmp_path / "bare")
    with pytest.raises(UserError, match="tokenizer"):
        starting_tokenizer(small_model_settings(tmp_path / "bare"), ["en"], [])


@pytest.mark.parametrize("kept", [0, 100, 0.5])
def test_a_truncated_checkpoint_is_named(family_setup, tmp_path, kept):
    path = tmp_path / "best.ckpt"
    save_backbone(path, family_setup("scratch"), step=1)
    whole = path.read_bytes()
    path.write_bytes(whole[: kept if isinstance(kept, int) else len(whole) // 2])
    with pytest.raises(UserError, match=r"best\.ckpt is damaged"):
        read_checkpoint(path)


def test_a_failed_write_keeps_the_earlier_checkpoint(family_setup, tmp_path):
    resource = pytest.importorskip("resource")
    setup, path = family_setup("scratch"), tmp_path / "best.ckpt"
    save_backbone(path, setup, step=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*best\.ckpt"):
            save_backbone(path, setup, step=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_checkpoint(path)["step"] == 1
    assert list(tmp_path.iterdir()) == [path]
