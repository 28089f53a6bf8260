"""Both sides of the DPO benchmark get the same pairs. Only the benchmark itself needs TRL."""

import sys

import pytest

from retort_core.errors import UserError
from speed.dpo import require_trl, retort_dpo, token_pairs


def test_trl_gets_every_pair_that_retort_trains_on(causal_folders):
    settings = ["model=dpo", f"model.pretrained={causal_folders['gpt2']}", "data.tasks=en-en", "data.limit=3"]
    settings += ["data.labels=false", "data.batch_size=4", "data.device_tokens=200"]
    pairs = token_pairs(settings)
    assert retort_dpo(settings, 2)["pairs"] == len(pairs) > 10
    assert all(pair["chosen_ids"][-1] == pair["rejected_ids"][-1] == pair["prompt_ids"][-1] for pair in pairs)
    assert all(pair["chosen_ids"] != pair["rejected_ids"] for pair in pairs)


def test_a_missing_trl_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(UserError, match="pip install trl"):
        require_trl()
