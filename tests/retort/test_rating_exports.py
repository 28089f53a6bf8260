"""`retort agreement` on files as crowdsourcing tools and public data sets write them."""

import json

import pandas as pd
import pytest

from evaluation.metric import Metric
from retort.commands.score import score
from retort_core.errors import UserError
from tests.retort.made_up_runs import command_output
from tests.retort.test_agreement import figures, made_up, saved

NAMES = {"context": "Input.History", "reply": "Input.bot_reply", "rating": "Answer.Overall"}
OPTIONS = [word for name, field in NAMES.items() for word in (f"--{name}", field)]


class Turns(Metric):
    def values(self, replies):
        return [len(row.context) for row in replies]


def row_per_rater(records):
    return [one | {"rating": one["rating"][rater]} for rater in range(3) for one in records]


def test_rows_with_one_context_and_reply_are_that_replys_ratings(tmp_path):
    records = made_up(9)
    rows = row_per_rater(records)
    rows[-1]["reply"] = rows[-1]["reply"].replace(" ", "\u00a0")
    assert figures(saved(tmp_path, rows)) == figures(saved(tmp_path, records))


def test_another_set_or_context_makes_another_reply(tmp_path):
    (record,) = made_up(1)
    found = figures(saved(tmp_path, [record, record | {"context": ["Bye."]}, record | {"set": "fluency"}]))
    assert (found["all"]["length"]["n"], found["fluency"]["length"]["n"]) == (2, 1)


def test_options_name_the_fields_of_a_batch(tmp_path):
    records, path = (
        [one | {"set": f"part {number % 2}"} for number, one in enumerate(made_up(9))],
        tmp_path / "batch.csv",
    )
    names = NAMES | {"reference": "Input.gold", "set": "HITTypeId"}
    pd.DataFrame(row_per_rater(records)).rename(columns=names).to_csv(path, index=False)
    found = figures(path, *OPTIONS, "--reference", "Input.gold", "--set", "HITTypeId")
    assert found == figures(saved(tmp_path, records))
    with pytest.raises(UserError, match=r"there is no Input\.true"):
        figures(path, *OPTIONS, "--reference", "Input.true")


def test_errors_spell_fields_as_the_file_does(tmp_path):
    path = saved(tmp_path, [dict(zip(NAMES.values(), ["Hi.", "Hello.", "good"], strict=True))])
    with pytest.raises(UserError, match=r"(?s)Input\.bot_reply: .*--context"):
        figures(path)
    with pytest.raises(UserError, match=r"Input\.bot_reply: .*"):
        command_output(score, path)
    with pytest.raises(UserError, match=r"line 1: the Answer\.Overall must be a number"):
        figures(path, *map(str.lower, OPTIONS))


@pytest.mark.parametrize("spell", ["\n".join, "\r\n\r\n".join, json.dumps])
def test_a_context_that_is_a_string_has_a_turn_per_line(tmp_path, spell):
    contexts = [["One."], ["One.", "Two."], ["One.", "Two.", "Three."]]
    records = [{"context": spell(turns), "reply": "So.", "rating": len(turns)} for turns in contexts]
    records.append({"context": ["A list's\nturn\nstays\nwhole."], "reply": "So.", "rating": 1})
    found = figures(saved(tmp_path, records), f"metrics.turns._target_={__name__}.Turns")
    assert found["all"]["turns"]["spearman"] == pytest.approx(1)
