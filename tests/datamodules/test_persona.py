import json

import numpy as np
import pytest

from datamodules.corpora import custom
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from datamodules.settings import DataSettings, Task
from lightning_modules.backbones.starting_point import starting_tokenizer
from lightning_modules.inference.texts import encode_contexts
from retort_core.errors import UserError
from tests.small_models import small_model_settings

TURNS = ["Any pets?", "A cat.", "Its name?", "Moss."]
FILES = {
    "list.jsonl": json.dumps({"Persona": ["I keep bees.", "I row."], "messages": TURNS}),
    "system.jsonl": json.dumps([{"role": "System", "content": "I keep bees. I row."}, *TURNS]),
    "rows.jsonl": "\n".join(
        json.dumps({"dialogue_id": 1, "text": text, "persona": "I keep bees. I row."}) for text in TURNS
    ),
    "rows.csv": "dialogue_id;text;persona\n"
    + "\n".join(f"1;{text};{'I keep bees. I row.' * (text == TURNS[0])}" for text in TURNS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_persona_opens_the_dialogue_and_is_not_what_its_first_turn_answers(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    expected = Dialogue({"en": ("I keep bees. I row.", *TURNS)}, response_turns=(2, 3, 4), has_persona=True)
    assert custom.read_file(Source(tmp_path / name), custom.CustomOptions(persona_key="persona")) == [
        expected
    ]


def test_a_key_that_no_dialogue_has_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(FILES["list.jsonl"])
    with pytest.raises(UserError, match=r"data\.persona_key is profile"):
        custom.read_file(Source(tmp_path / "a.jsonl"), custom.CustomOptions(persona_key="profile"))


@pytest.mark.parametrize("family", ["scratch", "gpt2", "llama"])
@pytest.mark.parametrize("persona", ["I keep bees.", "I keep bees. " * 50])
def test_a_persona_survives_when_a_long_context_is_cut(causal_folders, family, persona):
    context = [f"This is turn {number} of many." for number in range(40)]
    tokenizer = starting_tokenizer(
        small_model_settings(causal_folders.get(family)), ["en"], [*context, persona] * 2
    )
    settings = DataSettings(source_tokens=150, utterance_tokens=60)
    split = encode_contexts([context, context[:1]], Task("en", "en"), tokenizer, settings, persona=persona)
    forward = split.batch(np.arange(2)).forward
    long, short = tokenizer.decode(
        [ids[mask].tolist() for ids, mask in zip(forward.source.ids, forward.source.mask, strict=True)]
    )
    assert 0 <= long.index("I keep bees.") < long.index(context[-1]) and context[0] not in long
    assert short.index("I keep bees.") < short.index(context[0])
    lengths = forward.source.lengths.numpy() + (forward.prefix.shape[1] if family != "scratch" else 0)
    assert (lengths <= split.lengths()[:, 0]).all() and split.lengths()[:, 0].max() <= 150
