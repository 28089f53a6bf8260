"""LoRA on a base model, whose chat template has tokens that pretraining never saw."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lightning_modules.model_spec import ModelSpec
from lightning_modules.saving import generator_checkpoint, load_backbone
from lightning_modules.settings import DecodeSettings
from lightning_modules.training.checkpoint_files import write_checkpoint
from retort.experiment import build
from tests.lightning_modules.causal_setups import SIZES
from tests.small_models import train

# The template's tokens are not neighbours, and the one that ends a turn also pads.
WORDS = ["<unk>", "<turn>", "<spare>", "<end>", "user", "assistant", "system", "tool", "yes", *"abcdefghijkl"]
TURN, END = 1, 3
TEMPLATE = (
    "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)


def base_model_with_lora(folder, kind, tied):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(WORDS[:4])
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    ids = {"vocab_size": len(WORDS), "pad_token_id": END, "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SIZES, **ids, tie_word_embeddings=tied)
    )
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[1:4] = 0.01  # so that a frozen <end> is never likelier than <spare>
    model.save_pretrained(folder)
    chats = [[f"{one} {other}", "yes"] for one in WORDS[9:] for other in WORDS[9:13]]
    lines = (
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in chats
    )
    (folder / "chats.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    method, data = build(
        *("data=custom", f"data.root={folder / 'chats.jsonl'}", "model=gpt", f"model.pretrained={folder}"),
        *("lora=default", "lora.rank=2", "lora.alpha=2", "optim.lr=0.1"),
    )
    return model, method, data


@pytest.mark.parametrize(
    ("kind", "tied"),
    [
        ("gemma", True),
        pytest.param("phi", False, marks=pytest.mark.release),
        *(pytest.param("llama", tied, marks=pytest.mark.release) for tied in (True, False)),
    ],
)
def test_lora_learns_to_end_its_replies_and_changes_no_other_row(tmp_path, kind, tied):
    """Gemma scales its embeddings, and Phi's output layer has a bias."""
    base, method, data = base_model_with_lora(tmp_path, kind, tied)
    train(method, data, steps=20)
    batch = data.encoded("train").batch(np.arange(4))
    write_checkpoint(tmp_path / "best.ckpt", generator_checkpoint(method, batch, 0))
    merged = load_backbone(tmp_path / "best.ckpt", data.tokenizer)
    replies = merged.candidates(batch, DecodeSettings(max_tokens=5), 1)
    assert [best.ids for (best,) in replies] == [[WORDS.index("yes")]] * 4
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, table)().weight for model in (base, merged.model))
        assert (before != after).any(dim=1).nonzero().flatten().tolist() == [TURN, END]
    assert (merged.model.lm_head.weight is merged.token_embeddings()) == tied
    torch.testing.assert_close(merged.score(batch), method.backbone.score(batch), atol=1e-4, rtol=1e-4)


def test_a_checkpoint_whose_layout_lists_no_template_tokens_rebuilds_without_their_rows(tmp_path):
    _, method, _ = base_model_with_lora(tmp_path, "llama", tied=False)
    saved = method.spec.saved()
    assert ModelSpec.restored(saved, type(method)).rebuild().state_dict().keys() == method.state_dict().keys()
    assert saved["tokenizer"]["layout"].pop("template_tokens") == [TURN, END]
    earlier = ModelSpec.restored(saved, type(method)).rebuild()
    assert all(".lora_" in name for name, weight in earlier.named_parameters() if weight.requires_grad)
