"""Live ratings without a server: assignment, saving and scoring. A script makes up all of these ratings."""

import csv
import json
import random
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from datamodules.corpora import custom
from datamodules.corpora.custom.options import CustomOptions
from datamodules.dialogue import ReadRequest
from evaluation.ratings.collection import Collection, Position, Refused
from evaluation.ratings.gaps import Score, clustered_test
from evaluation.ratings.live_folder import LiveFolder, Setup
from retort.commands.ratings import app
from retort_core.errors import UserError
from tests.retort.made_up_runs import command_output

TITLE = "conversations en-en"


@pytest.fixture(autouse=True)
def _without_syncing(monkeypatch):
    """Skip syncing to disk, which would take most of the time in tests that save thousands of answers."""
    monkeypatch.setattr("os.fsync", lambda _: None)


def collection_in(path, systems=("old", "new"), criteria="xdailydialog-dialogue", min_replies=1, seed=0):
    folder = LiveFolder(path)
    if not folder.setup_file.exists():
        folder.write_setup(Setup(task="en-en", criteria=criteria, systems={name: {} for name in systems}))
    return Collection(folder, min_replies, random.Random(seed))


def position(collection, rater):
    view = collection.view(rater)
    return Position(rater, view.conversation_id, len(view.messages))


def say(collection, rater, text="Hello", replies=None):
    """Send a message. By default each system replies with its name, so the test knows the assignment."""
    replies = replies or {name: f"I am {name}" for name in collection.setup.systems}
    collection.add_message(position(collection, rater), text, replies)
    return collection.view(rater)


def grade_one(collection, rater, grades):
    """Hold a conversation, and give it the entry of `grades` for its system."""
    system = say(collection, rater).messages[-1].content.split()[-1]
    given = dict.fromkeys(collection.setup.criterion_names, grades[system])
    collection.grade(position(collection, rater), given)
    return system


def pick_one(collection, rater, winner):
    offered = say(collection, rater).offered
    collection.pick(position(collection, rater), winner and offered.index(f"I am {winner}"))


def records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def scored(path):
    return json.loads(command_output(app, "score", path, "--json"))


def test_each_rater_meets_every_system_in_a_random_order_across_restarts(tmp_path):
    grades, met = dict.fromkeys("abc", 1), {"ann": [], "bo": []}
    for restart in range(12):
        collection = collection_in(tmp_path, "abc", seed=restart)
        for rater, systems in met.items():
            systems.append(grade_one(collection, rater, grades))
    rounds = ["".join(systems[start : start + 3]) for systems in met.values() for start in range(0, 12, 3)]
    assert {"".join(sorted(order)) for order in rounds} == {"abc"} and len(set(rounds)) > 2


def test_raters_who_chat_at_the_same_time_are_spread_over_the_systems(tmp_path):
    collection = collection_in(tmp_path, "abc")
    met = Counter(say(collection, f"worker {number}").messages[-1].content for number in range(30))
    assert list(met.values()) == [10, 10, 10]


def test_pairs_are_balanced_and_either_system_may_come_first(tmp_path):
    collection, offers = collection_in(tmp_path, "abc", criteria=None), []
    for _ in range(30):
        offers.append(tuple(say(collection, "ann").offered))
        collection.pick(position(collection, "ann"), 0)
    assert list(Counter(map(frozenset, offers)).values()) == [10, 10, 10] and len(set(offers)) == 6


def test_a_conversation_keeps_its_system_and_cannot_be_skipped_or_graded_early(tmp_path):
    collection = collection_in(tmp_path, min_replies=3)
    say(collection, "Ann Lee")
    say(collection, "Ann Lee")
    collection = collection_in(tmp_path, min_replies=3)
    with pytest.raises(Refused, match="needs 3 replies"):
        collection.grade(position(collection, "ann lee"), {"coherence": 2})
    with pytest.raises(Refused, match="Give your answer"):
        collection.start_again(position(collection, "ann lee"))
    replies = [message.content for message in say(collection, " ANN  lee").messages[1::2]]
    assert replies == [replies[0]] * 3


def test_a_repeated_request_counts_once_even_after_a_restart(tmp_path):
    collection = collection_in(tmp_path)
    start = position(collection, "ann")
    for _ in range(2):
        collection.add_message(start, "Hello", {"old": "Hi", "new": "Hi"})
    end = position(collection, "ann")
    collection.grade(end, {"coherence": 2})
    collection = collection_in(tmp_path)
    collection.grade(end, {"coherence": 2})
    with pytest.raises(Refused, match="not saved"):
        collection.grade(end, {"coherence": 0})
    (saved,) = records(tmp_path / "conversations.jsonl")
    assert saved["messages"] == [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    assert (saved["rating"], saved["system"] in ("old", "new")) == (2, True)
    assert (collection.view("ann").messages, collection.view("ann").answers) == ([], 1)


def test_a_chat_goes_on_from_the_pick_even_if_the_server_stops_right_after_saving_it(tmp_path):
    collection = collection_in(tmp_path, criteria=None)
    offered, asked = say(collection, "ann").offered, position(collection, "ann")
    collection.pick(asked, 1)
    collection = collection_in(tmp_path)
    collection.pick(asked, 1)
    with pytest.raises(Refused, match="not saved"):
        collection.pick(asked, 0)
    assert [message.content for message in collection.view("ann").messages] == ["Hello", offered[1]]
    (pair,) = records(tmp_path / "pairs.jsonl")
    assert [pair[side][0]["content"] for side in ("rejected", "chosen")] == offered
    assert offered[1] == f"I am {pair['chosen_system']}"


def test_an_answer_that_cannot_be_written_can_be_sent_again(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    collection = collection_in(tmp_path)
    grade_one(collection, "ann", {"old": 1, "new": 1})
    say(collection, "ann")
    end = position(collection, "ann")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space"):
        patch.setattr("os.fsync", full_disk)
        collection.grade(end, {"coherence": 2})
    collection.grade(end, {"coherence": 2})
    assert [record["rating"] for record in records(tmp_path / "conversations.jsonl")] == [1, 2]


def test_replies_that_differ_only_in_spacing_and_case_look_the_same_and_tie(tmp_path):
    collection = collection_in(tmp_path, criteria=None)
    replies = {"old": "yes , i know marco .", "new": "Yes, I know Marco."}
    view = say(collection, "ann", "Do you know Marco?", replies)
    assert (view.offered, view.messages[-1].content, view.answers) == ([], replies["new"], 0)
    assert len(records(tmp_path / "ties.jsonl")) == 1 and not (tmp_path / "pairs.jsonl").exists()


def test_the_custom_reader_reads_the_picks_and_keeps_a_conversation_in_one_split(tmp_path):
    collection, expected = collection_in(tmp_path, criteria=None), set()
    for number in range(30):
        rater, said = f"worker {number}", []
        for text in (f'["a list?", {number}]', "你好\u2028<b>"):
            say(collection, rater, text, {"old": f"No {number}", "new": '{"role": "Yes"}'})
            collection.pick(position(collection, rater), 0)
            said += [text, collection.view(rater).messages[-1].content]
            expected.add(tuple(" ".join(utterance.split()) for utterance in said))
    corpus = custom.read(ReadRequest(tmp_path / "pairs.jsonl", ("en",)), CustomOptions())
    splits = [[dialogue.texts("en") for dialogue in split] for split in corpus.splits.values()]
    assert {
        tuple(" ".join(text.split()) for text in texts) for split in splits for texts in split
    } == expected
    assert sum(len({texts[0] for texts in split}) for split in splits) == 30


def test_a_gap_between_grades_is_a_t_test_over_the_raters_if_they_differ_in_taste(tmp_path):
    collection = collection_in(tmp_path)
    tastes = {"ann": (0, 2), "bo": (1, 1), "cy": (2, 2), "di": (1, 2)}
    for rater, (old, new) in tastes.items():
        for _ in range(10):
            grade_one(collection, rater, {"old": old, "new": new})
    say(collection, "ann")
    results, output = scored(tmp_path), " ".join(command_output(app, "score", tmp_path).split())
    assert results["means"][TITLE] == {"old": {"n": 20, "coherence": 1}, "new": {"n": 20, "coherence": 1.75}}
    (gap,), expected = results["gaps"][TITLE]["coherence"], ttest_1samp([2, 0, 0, 1], 0)
    assert (gap["gap"], gap["low"], gap["p"]) == pytest.approx(
        (0.75, expected.confidence_interval().low, expected.pvalue)
    )
    lowest = ttest_1samp([2, 1, 2, 2], 0).confidence_interval().low
    assert results["intervals"][TITLE]["new"]["coherence"] == pytest.approx([lowest, 2])
    assert f"new 20 1.75 95% CI {lowest:.2f} to 2.00 mBART (published)" in output
    assert "begun but not graded: 1 with" in output


def test_one_keen_rater_does_not_make_a_win_rate_significant(tmp_path):
    def win_rate(name, picks):
        collection = collection_in(tmp_path / name, criteria=None)
        for rater, winners in picks.items():
            for winner in winners:
                pick_one(collection, rater, winner)
                collection.start_again(position(collection, rater))
        (rate,) = scored(tmp_path / name)["win_rates"][TITLE]
        return rate

    keen = win_rate("keen", {"ann": ["new"] * 18, "bo": ["old", None], "cy": ["old", None, "new", "new"]})
    shared = win_rate(
        "shared", dict.fromkeys("ab", ["new"] * 5 + ["old"]) | dict.fromkeys("cd", ["new"] * 5 + [None])
    )
    for rate in (keen, shared):
        assert [rate[key] for key in ("system", "wins", "ties", "losses", "win_rate")] == [
            "new",
            20,
            2,
            2,
            0.875,
        ]
    assert keen["low"] < 0.5 < shared["low"] and shared["p"] < 0.05 < keen["p"]
    assert "new against old 20 2 2 0.88*" in " ".join(
        command_output(app, "score", tmp_path / "shared").split()
    )


def test_few_or_equal_scores_never_look_certain():
    wins = [Score(1, f"rater {number % 2}", str(number)) for number in range(10)]
    assert clustered_test(wins[:9], 0.5, (0, 1)) is None
    assert clustered_test(wins, 0.5, (0, 1)).margin > 0.2
    assert clustered_test(wins, [score._replace(rater="lone") for score in wins], (0, 1)) is None


def test_intervals_cover_the_true_gap_when_raters_have_favourites_and_work_unequally():
    generator, covered, naive = np.random.default_rng(0), 0, 0
    raters = np.repeat(np.arange(6), [20, 10, 4, 2, 2, 2])
    for _ in range(200):
        levels = generator.normal(0, 0.4, 6) + generator.normal(0, 0.5, (2, 6))
        grades = np.digitize(levels[:, raters] + generator.normal(0, 0.5, (2, 40)), [-0.5, 0.5])
        first, second = (
            [
                Score(grade, str(rater), f"{side} {row}")
                for row, (grade, rater) in enumerate(zip(grades[side], raters, strict=True))
            ]
            for side in (0, 1)
        )
        covered += clustered_test(first, second, (0, 2)).p_value > 0.05
        naive += ttest_1samp(grades[0] - grades[1], 0).pvalue > 0.05
    assert naive < 150 and 184 <= covered < 200


def test_the_criteria_for_replies_get_their_mean_as_the_rating_and_no_published_rows(tmp_path):
    collection = collection_in(tmp_path, ["only"], "xdailydialog")
    say(collection, "ann")
    grades = {"fluency": 2, "appropriateness": 0, "informativeness": 2}
    with pytest.raises(Refused, match="not the grades"):
        collection.grade(position(collection, "ann"), {"fluency": 2})
    collection.grade(position(collection, "ann"), grades)
    assert records(tmp_path / "conversations.jsonl")[0]["rating"] == fmean(grades.values())
    results = scored(tmp_path)
    assert (results["means"][TITLE]["only"], results["published"][TITLE]) == ({"n": 1, **grades}, [])


def test_other_raters_can_grade_the_conversations_on_sheets(tmp_path):
    collection = collection_in(tmp_path / "live")
    for _ in range(6):
        grade_one(collection, "ann", {"old": 1, "new": 1})
    options = [
        "--criteria",
        "xdailydialog-dialogue",
        "--raters",
        1,
        "--samples",
        2,
        "--out",
        tmp_path / "out",
    ]
    command_output(app, "export", tmp_path / "live", *options)
    sheet = tmp_path / "out" / "sheets" / "rater-1.csv"
    with sheet.open(encoding="utf-8-sig") as lines:
        _, *rows = csv.reader(lines)
    grades = {"Person: Hello\nBot: I am old": 0, "Person: Hello\nBot: I am new": 2}
    sheet.write_text("item,coherence\n" + "".join(f"{item},{grades[text]}\n" for item, text, _ in rows))
    means = scored(tmp_path / "out")["means"][TITLE]
    assert means == {"old": {"n": 2, "coherence": 0}, "new": {"n": 2, "coherence": 2}}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda line: line * 2, "line 2: this repeats the answer in .*line 1"),
        (lambda line: line + line[:30], "line 2: not valid JSON"),
        (lambda line: line.replace('"coherence":1', '"coherence":3'), "line 1: grades.coherence"),
        (lambda line: line.replace("coherence", "fluency"), "line 1: grades must hold coherence"),
        (lambda line: line.replace('"system":"', '"system":"x'), "line 1: the system must be one of"),
        (lambda line: "", "no ratings yet"),
    ],
)
def test_a_damaged_file_is_refused_by_its_line(tmp_path, edit, message):
    grade_one(collection_in(tmp_path), "ann", {"old": 1, "new": 1})
    file = tmp_path / "conversations.jsonl"
    file.write_text(edit(file.read_text()))
    with pytest.raises(UserError, match=message):
        scored(tmp_path)
