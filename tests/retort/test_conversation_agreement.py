"""`retort agreement` on rated conversations. A script makes up all of these ratings."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from evaluation.conversations.conversation import Conversation
from evaluation.conversations.metric import ConversationMetric
from evaluation.metric import Metric
from retort.commands.agreement import agreement
from retort_core.errors import UserError
from tests.retort import test_agreement
from tests.retort.made_up_runs import command_output
from tests.retort.test_agreement import figures, saved
from tests.retort.test_live_ratings import collection_in, position, say


class Threes(ConversationMetric):
    def conversation_values(self, conversations, turn_values):
        return [" ".join(chat.replies).count("w3") or None for chat in conversations]


class GermanOnly(Threes):
    def applies_to_conversations(self, conversations):
        return conversations[0].task == "de-de"


class Billed(Metric):
    costly = True

    def values(self, replies):
        raise AssertionError("This would pay for every turn.")


def using(metric):
    return f"metrics.mine._target_={__name__}.{metric.__name__}"


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr("evaluation.ratings.agreement._ROUNDS", 50)


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def made_up(count, systems=3):
    random = np.random.default_rng(0)

    def text():
        return " ".join(f"w{word}" for word in random.integers(9, size=random.integers(1, 9)))

    return [
        {
            "messages": chat(*(text() for _ in range(4))),
            "system": f"bot {number % systems}",
            "rating": random.integers(1, 6, size=2).tolist(),
        }
        for number in range(count)
    ]


def test_the_figures_are_scipys_per_conversation_and_per_system(tmp_path):
    records = made_up(45, systems=11)
    found = figures(saved(tmp_path, records), using(Threes))["all"]
    replies = [" ".join(message["content"] for message in one["messages"][1::2]) for one in records]
    table = pd.DataFrame(
        {
            "system": [one["system"] for one in records],
            "rating": [np.mean(one["rating"]) for one in records],
            "mine": [text.count("w3") or None for text in replies],
            "length": [len(text.split()) / 2 for text in replies],
        }
    )
    for name in ("mine", "length"):
        scored = table[["system", "rating", name]].dropna()
        means = scored.groupby("system").mean().round(9)
        assert (found[name]["n"], found[name]["system_n"]) == (len(scored), len(means))
        assert found[name]["spearman"] == pytest.approx(spearmanr(scored[name], scored.rating).statistic)
        assert found[name]["system_spearman"] == pytest.approx(spearmanr(means[name], means.rating).statistic)
    length = found["length"]
    assert length["low"] < length["spearman"] < length["high"]
    assert length["system_low"] < length["system_spearman"] < length["system_high"]
    assert found["mine"]["n"] < found["chat_repetition"]["n"] == found["raters"]["n"] == 45
    assert "bleu2" not in found


def test_only_a_set_that_names_systems_gets_figures_per_system(tmp_path):
    records = made_up(6)
    path = saved(tmp_path, [*records, *(one | {"system": None, "set": "bare"} for one in records)])
    found, printed = figures(path), command_output(agreement, path)
    assert found["bare"]["length"].keys() == {"spearman", "low", "high", "n"}
    assert (found["all"]["length"]["system_n"], found["all"]["length"]["system_low"]) == (3, None)
    assert "bare, 6 rated conversations" in printed and "all, means per system" in printed
    assert "bare, means per system" not in printed


def test_the_ratings_of_retort_serve_are_read_as_they_are(tmp_path):
    collection, replies = collection_in(tmp_path), {"old": "No.", "new": "Yes, I would love to."}
    for number in range(6):
        is_new = "love" in say(collection, "ann", f"Tea at {number}?", replies).messages[-1].content
        collection.grade(position(collection, "ann"), {"coherence": 2 if is_new else 0})
    found = figures(tmp_path / "conversations.jsonl")
    assert found == figures(tmp_path) and found["all"]["length"]["n"] == 6
    assert [found["all"]["length"][key] for key in ("spearman", "system_spearman")] == pytest.approx([1, 1])


def test_a_runs_conversations_count_with_the_turns_that_the_system_wrote(tmp_path):
    def rated(rating, *texts, **details):
        return asdict(Conversation("0", "de-de", chat(*texts), **details)) | {"rating": rating}

    records = [
        rated(1, "a", "w3 w3 w3 w3", "w3 w3 w3", "w3", opening=2),
        rated(2, "a", "w3 w3 w3 w3", "w3", "w3", opening=2, self_chat=True),
        rated(3, "w3", "w3 w3 w3"),
    ]
    path = saved(tmp_path, records)
    assert figures(path, using(GermanOnly))["all"]["mine"]["spearman"] == pytest.approx(1)
    with pytest.raises(UserError, match="mine scores none of these it-it conversations"):
        figures(path, using(GermanOnly), "--task", "it-it")


def test_tool_calls_in_an_opening_do_not_shorten_it(tmp_path):
    calls = [{"function": {"name": "search"}}]
    opening = [*chat("Hi."), {"role": "assistant", "content": "Wait.", "tool_calls": calls}]
    records = [
        {
            "messages": [
                *opening,
                {"role": "assistant", "content": "w3 " * (9 - 2 * rating)},
                *chat("So?", "w3 " * rating),
            ],
            "opening": 3,
            "rating": rating,
        }
        for rating in (1, 2, 3)
    ]
    assert figures(saved(tmp_path, records), using(Threes))["all"]["mine"]["spearman"] == pytest.approx(1)


def test_conversations_with_one_opening_are_resampled_together(tmp_path):
    records = [one | {"messages": [*chat("Hi.", "Hello."), *one["messages"]]} for one in made_up(12)]
    assert figures(saved(tmp_path, records))["all"]["length"]["low"] is not None
    assert figures(saved(tmp_path, [one | {"opening": 2} for one in records]))["all"]["length"]["low"] is None


def test_a_metric_that_costs_money_per_reply_is_not_run_on_each_turn(tmp_path):
    with pytest.raises(UserError, match="mine is costly"):
        figures(saved(tmp_path, made_up(2)), using(Billed))


def test_a_metric_cannot_replace_a_built_in_score(tmp_path):
    with pytest.raises(UserError, match="second score named chat_echo"):
        figures(saved(tmp_path, made_up(2)), using(Threes).replace("mine", "chat_echo"))


def test_a_table_with_a_row_per_rater_gives_what_json_lines_gives(tmp_path):
    records = made_up(6)
    rows = [
        {"Chat": json.dumps(one["messages"]), "Bot": one["system"], "Score": one["rating"][rater]}
        for rater in range(2)
        for one in records
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "rated.csv", sep=";", index=False)
    options = ["--messages", "Chat", "--system", "Bot", "--rating", "Score"]
    assert figures(tmp_path / "rated.csv", *options) == figures(saved(tmp_path, records))


def test_messages_beside_a_reply_are_not_a_rated_conversation(tmp_path):
    records = test_agreement.made_up(6)
    with_messages = [one | {"messages": chat(*one["context"])} for one in records]
    assert figures(saved(tmp_path, with_messages)) == figures(saved(tmp_path, records))
    with pytest.raises(UserError, match="--system bot does not apply to records with context, reply"):
        figures(saved(tmp_path, with_messages), "--system", "bot")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": []}, "there are no messages"),
        ({"messages": ["Hi.", "Hello."]}, "message 1 has no role"),
        ({"messages": [*chat("Hi."), {"role": "Eliza", "content": "Oh?"}]}, "message 2 has the role 'eliza'"),
        ({"messages": [{"role": "assistant", "said": "Oh?"}]}, "cannot read the messages"),
        ({"messages": [*chat("Hi."), {"role": "assistant"}]}, "the message .* has no content"),
        ({"messages": chat("Hi.")}, "this conversation has no turn to score"),
        ({"opening": 5}, "opening must"),
        ({"self_chat": "maybe"}, "self_chat must"),
        ({"task": "chitchat"}, "the task must be two languages"),
        ({"rating": "good"}, "the rating must be a number"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, change, message):
    *good, last = made_up(3)
    with pytest.raises(UserError, match=rf"rated.jsonl, line 3: {message}"):
        figures(saved(tmp_path, [*good, last | change]))
