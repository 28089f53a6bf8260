import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForSeq2SeqLM

from datamodules.tokens.trimming import trimmed
from retort_core.errors import UserError
from tests.marks import for_release
from tests.small_models import small_model_settings, small_setup

FAMILIES = ("bart", "mbart-50", *for_release("mt5"))  # mT5 has a Unigram vocabulary, as mBART has


@pytest.fixture(scope="module")
def whole_and_trimmed(family_settings, family_setup):
    @cache
    def setups(family):
        settings = replace(family_settings(family), trim_vocabulary=True)
        backbone, data = small_setup(settings, tasks=["en-de", "de-en"])
        return family_setup(family), (backbone.eval(), data)

    return setups


def pieces(tokenizer, texts):
    return [[tokenizer.piece(token) for token in ids] for ids in tokenizer.encode(texts)]


def lines(data, split):
    return [line for d in data.corpus.splits[split] for name in ("en", "de") for line in d.utterances[name]]


@pytest.mark.parametrize("family", FAMILIES)
def test_training_text_alone_chooses_the_pieces_and_is_split_as_before(whole_and_trimmed, family):
    (_, whole), (_, cut) = whole_and_trimmed(family)
    train, test = lines(cut, "train"), lines(cut, "test")
    assert pieces(cut.tokenizer, train) == pieces(whole.tokenizer, train)
    assert pieces(cut.tokenizer, test) != pieces(whole.tokenizer, test)
    assert len(cut.tokenizer) < len(whole.tokenizer) / (2 if family == "mbart-50" else 10)  # it has few
    if family != "bart":  # which also keeps the parts that its pieces are merged from
        kept = set(map(cut.tokenizer.piece, range(cut.tokenizer.layout.first_new_id)))
        used = {piece for line in pieces(cut.tokenizer, train) for piece in line}
        control = {token["content"] for token in json.loads(cut.tokenizer.definition)["added_tokens"]}
        characters = {piece for piece in kept if len(piece) == 1}
        assert not [piece for piece in kept - used - control - characters if characters.issuperset(piece)]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_text_gains_an_unknown_token(whole_and_trimmed, family):
    whole, cut = (data.tokenizer for _, data in whole_and_trimmed(family))
    # Every piece of the whole vocabulary as text, and characters that only the normaliser can place.
    texts = whole.decode(np.array_split(np.arange(len(whole)), 2000))
    texts += ["ＡＢＣ ﬁn ½ ™", "Żółć 🦜 龘", "café"]
    assert cut.decode(cut.encode(texts)) == whole.decode(whole.encode(texts))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_kept_piece_keeps_its_logit(whole_and_trimmed, family):
    (whole, whole_data), (cut, cut_data) = whole_and_trimmed(family)
    old_ids = {whole_data.tokenizer.piece(token): token for token in range(len(whole_data.tokenizer))}
    kept = torch.tensor([old_ids[cut_data.tokenizer.piece(n)] for n in range(cut.layout.first_new_id)])
    ids = torch.tensor(cut_data.tokenizer.encode(lines(cut_data, "train")[:1]))
    ours = cut.model(ids, decoder_input_ids=ids).logits
    theirs = whole.model(kept[ids], decoder_input_ids=kept[ids]).logits
    torch.testing.assert_close(ours[..., : len(kept)], theirs[..., kept])
    assert ours.shape[-1] == len(cut_data.tokenizer)
    assert (cut.model.lm_head.weight is cut.model.get_input_embeddings().weight) == (family != "mt5")
    for name in ("en", "de"):
        prefixes = (
            [data.tokenizer.piece(token) for token in data.tokenizer.layout.decoder_prefixes[name]]
            for data in (whole_data, cut_data)
        )
        assert next(prefixes) == next(prefixes)


@pytest.mark.parametrize("trim", [True, False])
def test_a_tokenizer_longer_than_the_checkpoints_table_gets_a_row_for_each_id(
    family_settings, tmp_path, trim
):
    folder = shutil.copytree(family_settings("mbart-cc25").pretrained, tmp_path / "short")
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.resize_token_embeddings(model.config.vocab_size - 1)
    model.save_pretrained(folder)
    backbone, data = small_setup(small_model_settings(folder, trim_vocabulary=trim))
    rows = backbone.model.lm_head.weight
    assert len(rows) == backbone.model.final_logits_bias.numel() == len(data.tokenizer)
    assert torch.equal(rows[:5], model.lm_head.weight[:5])


def test_a_character_without_a_piece_of_its_own_stays_spellable():
    vocabulary = [("<unk>", 0.0), ("a", -1.0), ("aa", -1.0), ("aß", -1.0), ("<0x41>", -1.0)]
    cut = trimmed(Tokenizer(models.Unigram(vocabulary, 0)), ["a"], fixed_ids=0)
    assert cut.get_vocab() == {"<unk>": 0, "a": 1, "aß": 2, "<0x41>": 3}


def test_another_kind_of_tokenizer_is_refused_with_the_key():
    with pytest.raises(UserError, match=r"model\.trim_vocabulary=false"):
        trimmed(Tokenizer(models.WordPiece({"a": 0}, unk_token="a")), ["a"], fixed_ids=0)
