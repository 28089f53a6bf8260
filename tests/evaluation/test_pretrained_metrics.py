"""The pretrained models inside learned metrics: which layer they use, and in which precision."""

import shutil

import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer

from evaluation.judge.likelihood import LikelihoodGain
from evaluation.learned.bertscore import BertScore, BertScoreOptions
from retort_core.errors import UserError


def test_bertscore_never_guesses_a_layer(tmp_path):
    folder, words = tmp_path / "encoder", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "tea", "milk"]
    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "num_hidden_layers": 12}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    with pytest.raises(UserError, match=r"Set metrics\.bertscore\.layer, from 1 to 12"):
        BertScore(BertScoreOptions(str(folder)))
    named = shutil.copytree(folder, tmp_path / "bert-base-uncased")
    assert BertScore(BertScoreOptions(str(named))).identity.endswith("layer 9")
    assert BertScore(BertScoreOptions(str(folder), -1)).identity.endswith("layer 12")


def test_a_judges_language_model_ignores_the_mixed_precision_of_its_caller(causal_folders):
    plain, mixed = (LikelihoodGain(str(causal_folders["gpt2"])) for _ in range(2))
    contexts, replies = [["Would you like some tea?"]], ["Yes, with milk."]
    with torch.autocast("cpu", torch.bfloat16):
        found = mixed(contexts, replies)
    assert found == plain(contexts, replies)
