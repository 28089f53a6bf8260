"""With no length set, a model learns long replies whole, and writes them to their end."""

import json
import random

import numpy as np

from retort.experiment import build
from tests.small_models import train


def test_replies_of_200_words_are_written_to_their_end(tmp_path):
    chance = random.Random(0)
    words = [a + b + c for a in "bdgkmprst" for b in "aeiou" for c in "bdgklmnprst"]
    chosen = chance.sample(words, 400)
    chats = [["Tell me one.", " ".join(chosen[:200])], ["And another?", " ".join(chosen[200:])]]
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats * 2))
    size = ["model.width=32", "model.layers=1", "model.feed_forward=32", "model.dropout=0", "optim.lr=0.02"]
    method, data = build("data=custom", f"data.root={tmp_path}", *size)
    backbone = train(method, data, 60).backbone
    found = backbone.candidates(data.encoded("test").batch(np.arange(2)), method.spec.decode, 1)
    assert data.tokenizer.decode([best.ids for (best,) in found]) == [reply for _, reply in chats]
