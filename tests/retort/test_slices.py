"""`retort compare --slice` and `--sort gap`."""

import csv
import gzip
import io
import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from rich.cells import cell_len

from datamodules.dialogue import ACTS, TOPICS
from evaluation.counts import score_replies
from evaluation.metric import Replies
from evaluation.predictions import read_predictions, write_predictions
from evaluation.scores.subsets import DialogueCounts
from evaluation.statistics.per_dialogue import Sums, ratio
from retort.commands.compare import compare
from retort.commands.measure import measure
from retort.reports.runs import compare_runs, open_results
from retort.run.folder import RunFolder
from retort.run.migrations import upgrade
from retort.run.opening import open_run
from retort_core.errors import UserError
from retort_core.text import word_tokens
from tests.browser import Browser, needs_chromium
from tests.retort.made_up_metrics import Letters
from tests.retort.made_up_runs import command_output, made_up_run, rewrite
from tests.retort.real_runs import ROOT, copy_of

STORED = ROOT / "tests" / "retort"
NO_KNN = {"knn.name": "none"}
KEYS = "turn,context_length,reference_length,act,emotion,topic"


def labelled(row):
    """Give every example one topic, and the act `question` to turns 1 and 3. Turn 5 has no act."""
    labels = {"topic": "work"} | ({"act": ACTS[row.turn % 2]} if row.turn < 5 else {})
    return replace(row, labels=labels, group=f"pair {int(row.dialogue) // 2}")


@pytest.fixture(scope="module")
def runs(shared_folder):
    """Three seeds each of `plain` and `planted`, which differ only in that `planted` knows turn 2."""
    names = ["plain"] * 3 + ["planted"] * 3

    def fill(folder):
        for seed, name in enumerate(names):
            settings = {"model.name": name, "seed": seed, **NO_KNN}
            run = made_up_run(folder / str(seed), settings, dialogues=30, leaked_every=0, edit=labelled)
            if name == "planted":
                rewrite(run, "model", lambda row: row.reference if row.turn == 2 else row.prediction)
            upgrade(open_run(run.path))  # stores the score records, which each test would otherwise rebuild

    folder = shared_folder("slices", fill)
    return [folder / str(seed) for seed in range(len(names))]


def csv_lines(*arguments):
    return list(csv.DictReader(io.StringIO(command_output(compare, *arguments, "--format", "csv"))))


@pytest.fixture(scope="module")
def lines(runs):
    return csv_lines(*runs, "--slice", "turn,act,topic,reference_length", "--slice", "context_length")


def by_slice(lines, key, metric, system="planted", subset="all"):
    """Return the lines of one key's slices by name. The key "" gives the whole subset's line."""
    return {
        line["slice"].partition("=")[2]: line
        for line in lines
        if (line["slice"].partition("=")[0], line["metric"], line["system"], line["subset"])
        == (key, metric, system, subset)
    }


def replies_of(run, system="model"):
    return read_predictions(RunFolder(run).predictions(system))


def test_a_planted_gain_is_found_in_its_slice_alone(lines):
    turns = by_slice(lines, "turn", "f1_gain")
    assert list(turns) == ["1", "2", "3", "4", "5 to 8"]
    assert {name: line["mark"] for name, line in turns.items() if line["mark"]} == {"2": "*"}
    assert 0 < float(turns["2"]["gap_low"]) < float(turns["2"]["gap"]) < float(turns["2"]["gap_high"])
    assert turns["5 to 8"]["score"] and not turns["5 to 8"]["p"]  # it has fewer than 10 dialogues


@pytest.mark.parametrize("key", ["turn", "act", "reference_length", "context_length"])
@pytest.mark.parametrize("subset", ["all", "novel"])
def test_slices_add_up_to_the_whole(lines, key, subset):
    assert_slices_add_up(lines, key, "planted", ["f1_gain", "length"], subset)


def assert_slices_add_up(lines, key, system, means, subset="all"):
    for metric in means:
        whole = by_slice(lines, "", metric, system, subset)[""]
        parts = by_slice(lines, key, metric, system, subset).values()
        sizes, scores = ([float(line[column]) for line in parts] for column in ("examples", "score"))
        assert sum(sizes) == int(whole["examples"])
        assert np.average(scores, weights=sizes) == pytest.approx(float(whole["score"]))


@pytest.mark.parametrize(
    ("key", "name", "holds"),
    [
        ("turn", "3", lambda row: row.id.endswith(":3")),
        ("act", "question", lambda row: len(row.context) in (1, 3)),
        ("act", "unknown", lambda row: len(row.context) == 5),
        ("reference_length", "0 to 4", lambda row: len(row.reference.split()) <= 4),
        ("reference_length", "5 to 8", lambda row: 5 <= len(row.reference.split()) <= 8),
        ("context_length", "17 to 32", lambda row: 17 <= len(" ".join(row.context).split()) <= 32),
    ],
)
def test_a_slice_has_the_scores_of_its_replies(runs, lines, key, name, holds):
    seeds = [list(filter(holds, replies_of(run))) for run in runs[3:]]
    scores = [
        score_replies([row.prediction for row in rows], [row.reference for row in rows], "en")
        for rows in seeds
    ]
    for metric in ("bleu2", "dist2", "f1_word", "sacrebleu"):
        line = by_slice(lines, key, metric)[name]
        assert float(line["score"]) == pytest.approx(fmean(seed[metric] for seed in scores))
        assert (int(line["examples"]), line["runs"]) == (len(seeds[0]), "3")


@pytest.mark.parametrize("metric", ["f1_gain", "bleu2", "dist2"])
def test_a_slice_of_every_example_has_the_intervals_of_the_whole(lines, metric):
    """Equal intervals show that slices use the same resampled dialogues and variance between seeds."""
    whole, part = by_slice(lines, "", metric)[""], by_slice(lines, "topic", metric)["work"]
    for column in ("score", "sd", "low", "high", "gap_low", "gap_high", "p_uncorrected"):
        assert float(part[column]) == pytest.approx(float(whole[column]))
    assert part["compares"] == "methods"


def test_p_is_corrected_over_all_slices_and_systems_of_one_metric(runs):
    options = ["--slice", "turn", "--metrics", "f1_word", "--system", "planted", "--system", "parrot"]
    tested = [
        (float(line["p_uncorrected"]), float(line["p"]))
        for line in csv_lines(*runs, *options)
        if line["slice"] and line["p"] and line["subset"] == "all"
    ]
    assert len(tested) == 2 * 4  # turn 5 occurs in fewer than 10 groups of dialogues
    expected = 0
    for rank, (uncorrected, corrected) in enumerate(sorted(tested)):
        expected = min(1, max(expected, (len(tested) - rank) * uncorrected))
        assert corrected == pytest.approx(expected)


def simulated_marks(paths, trials):
    """Return the share of trials that star the planted slice, and the share that star any other slice.

    The runs at `paths` give only their dialogues and seeds. Examples fall into five slices at random.
    Each method has its own luck in each dialogue, and each seed in each slice, so a test that left out either
    would star too many.
    """
    (comparison,) = compare_runs(open_results(paths), subsets=())
    plain, planted = comparison.entries[:2]
    dialogues = Replies(replies_of(paths[0])).dialogues
    dialogue_of = np.repeat(np.arange(len(dialogues)), list(map(len, dialogues)))
    random, found, false = np.random.default_rng(0), 0, 0

    def counts(slice_of, gain):
        shared = random.normal(0, 3, len(dialogues))[dialogue_of] + gain * (slice_of == 0)
        for _ in range(len(plain.runs)):
            values = shared + random.normal(0, 1, 5)[slice_of] + random.normal(0, 3, len(slice_of))
            ones = np.ones(len(values), dtype=int)
            yield DialogueCounts(ones, {"f1_gain": Sums(np.column_stack([values, ones]), ratio)}, ["f1_gain"])

    for _ in range(trials):
        slice_of = random.choice(5, len(dialogue_of), p=[0.25, 0.4, 0.15, 0.1, 0.1])
        by_entry = {plain: list(counts(slice_of, 0)), planted: list(counts(slice_of, 8))}
        comparison.slices["random"] = {
            name: comparison.slice_of(np.flatnonzero(slice_of == name), dialogues, by_entry)
            for name in range(5)
        }
        first, *others = (
            scores[planted]["f1_gain"].mark for scores in comparison.slice_scores("random", "all").values()
        )
        found, false = found + bool(first), false + any(others)
    return found / trials, false / trials


def test_other_slices_are_starred_no_more_often_than_chance_allows(runs):
    found, false = simulated_marks(runs, trials=60)
    assert found >= 0.8 and false <= 0.05


@pytest.mark.release
@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_error_rate_over_slices_in_many_trials(tmp_path, seeds):
    settings = ({"model.width": seed // seeds, "seed": seed, **NO_KNN} for seed in range(2 * seeds))
    paths = [made_up_run(tmp_path / str(run["seed"]), run, dialogues=40).path for run in settings]
    found, false = simulated_marks(paths, trials=1000)
    print(
        f"{seeds} seeds: the planted slice is starred in {found:.1%} of trials, and another in {false:.1%}."
    )
    assert false <= 0.05 and (seeds == 2 or found >= 0.9)


def test_the_terminal_shows_the_novel_slices_in_80_columns(runs, lines):
    text = command_output(compare, *runs, "--slice", "turn", "--name", "plain=a-long name-of lr 1e-05")
    assert max(map(cell_len, text.splitlines())) <= 80
    assert text.count("F1-gain by turn") == 1 and "1e-05" in text
    for name, line in by_slice(lines, "turn", "f1_gain", subset="novel").items():
        gap = f"{float(line['gap']):+.2f}" if line["p"] else ""
        assert re.search(
            rf"^{name} +{line['examples']} .* {float(line['score']):.2f} +{re.escape(gap)}", text, re.M
        )
    assert re.search(r"^2 .*\d\* +\+[\d.]+ to \+[\d.]+ ", text, re.M) and re.search(r"^all ", text, re.M)


def test_a_run_with_one_system_is_sliced_against_its_baselines(runs):
    systems = {line["system"] for line in csv_lines(runs[0], "--slice", "turn") if line["slice"]}
    assert systems == {"plain", "copy", "parrot", "random", "constant"}


def test_extra_references_of_one_run_count_in_every_runs_slices(tmp_path, runs):
    def with_reference(row):
        return replace(row, other_references=[row.context[-1]])

    other = made_up_run(tmp_path, NO_KNN, dialogues=30, leaked_every=0, edit=with_reference)
    assert_slices_add_up(csv_lines(runs[0], other.path, "--slice", "turn"), "turn", "plain", ["f1_gain"])


def test_predictions_carry_the_corpus_labels_and_their_turn_even_if_the_model_got_no_labels(learned_run):
    corpus = (ROOT / "datamodules/corpora/demo_data/en_test_human.txt").read_text().splitlines()
    for system in ("knn", "copy"):
        records = list(map(json.loads, learned_run.predictions(system).read_text().splitlines()))
        assert len(records) == 60
        for record in records:
            dialogue, turn = map(int, record["id"].split(":"))
            _, topic, acts, _ = corpus[dialogue].split("\t")
            assert record["turn"] == turn
            assert record["labels"].keys() == {"topic", "act", "emotion"}
            assert record["labels"]["topic"] == TOPICS[int(topic) - 1]
            assert record["labels"]["act"] == ACTS[int(acts.split()[turn]) - 1]


def test_grounding_is_not_a_turn(runs):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello"}]
    assert replace(replies_of(runs[0])[0], context=["Be kind.", "Hello"], messages=messages).turn == 1


def test_perplexity_and_a_measured_metric_are_sliced_without_measuring_again(
    small_run, tmp_path, monkeypatch
):
    run = copy_of(small_run, tmp_path / "run")
    command_output(measure, run.path, f"metrics.letters._target_={Letters.__module__}.Letters")
    monkeypatch.setattr(Letters, "scored", [])
    lines = csv_lines(run.path, "--slice", KEYS)
    assert not Letters.scored
    for key in KEYS.split(","):
        assert_slices_add_up(lines, key, "tiny + knn", ["letters", "f1_gain"])
    rows = replies_of(run.path, "knn")
    questions = [position for position, row in enumerate(rows) if row.labels["act"] == "question"]
    loss, tokens = np.array(json.loads(run.result("perplexity knn").read_text())["en-en"])[questions].sum(
        axis=0
    )
    expected = {
        "perplexity": np.exp(loss / tokens),
        "letters": fmean(len(rows[position].prediction) for position in questions),
    }
    for metric, score in expected.items():
        assert float(by_slice(lines, "act", metric, "tiny + knn")["question"]["score"]) == pytest.approx(
            score
        )

    shutil.rmtree(run.output("perplexity knn"))
    text = command_output(compare, run.path, "--slice", "act", "--metrics", "perplexity,verbatim,letters")
    assert "The slices leave out Verbatim, Perplexity," in text.replace(
        "Perplexity, Verbatim", "Verbatim, Perplexity"
    )
    assert "letters by act" in text and "Perplexity by act" not in text


@pytest.mark.parametrize("name", ["format_1/tuned", "format_5/finished", "format_6/finished"])
def test_runs_of_earlier_formats_are_sliced(name):
    lines = csv_lines(STORED / name, "--slice", "turn,reference_length")
    task, system = lines[0]["task"], lines[0]["system"]
    for key in ("turn", "reference_length"):
        assert_slices_add_up([line for line in lines if line["task"] == task], key, system, ["f1_gain"])


def test_an_earlier_run_gets_its_labels_from_its_corpus_or_says_that_it_cannot(tmp_path):
    run = copy_of(RunFolder(STORED / "format_2" / "imported"), tmp_path / "run")
    acts = by_slice(csv_lines(run.path, "--slice", "act"), "act", "f1_gain", "copy")
    test_dialogues = list(map(json.loads, gzip.decompress(run.corpus.read_bytes()).splitlines()[-3:]))
    places = (map(int, row.id.split(":")) for row in replies_of(run.path))
    expected = Counter(ACTS[test_dialogues[dialogue]["acts"][turn]] for dialogue, turn in places)
    assert {name: int(line["examples"]) for name, line in acts.items()} == expected
    run.corpus.unlink()
    with pytest.raises(
        UserError, match=r"earlier release.* lacks its corpus\.jsonl\.gz\. You can slice by turn"
    ):
        csv_lines(run.path, "--slice", "act")
    assert by_slice(csv_lines(run.path, "--slice", "turn"), "turn", "f1_gain", "copy")


def test_predictions_that_are_not_the_scored_ones_are_refused(small_run, tmp_path):
    run = copy_of(small_run, tmp_path / "run")
    write_predictions(run.predictions("model"), replies_of(run.path)[1:])
    with pytest.raises(UserError, match=r"model\.jsonl is damaged"):
        csv_lines(run.path, "--slice", "turn")
    run.predictions("model").write_text(run.predictions("knn").read_text().replace('"role"', '"speaker"'))
    with pytest.raises(UserError, match="line 1 is not a prediction: each message needs a role"):
        csv_lines(run.path, "--slice", "turn")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--slice", "turns"], f"must be one of {KEYS.replace(',', ', ')}, not turns. Did you mean turn"),
        (["--replies", 2, "--sort", "gaps"], "must be one of order, gap, not gaps"),
        (["--sort", "gap"], "Add --replies N"),
        (["--slice", "turn", "--replies", 2], "use --slice with --html"),
        (["--system", "copy"], "applies to --slice and to --sort gap"),
    ],
)
def test_a_bad_option_is_refused_before_any_run_is_opened(options, message):
    with pytest.raises(UserError, match=message):
        command_output(compare, "nowhere", *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--slice", "emotion"], "demo en-en have no emotion labels. You can slice by turn, context_length"),
        (["--slice", "turn", "--system", "plain"], "Those are: copy; parrot; random; constant"),
        (["--replies", 2, "--sort", "gap", "--metrics", "dist2,bleu2"], "copy has none in dist2"),
    ],
)
def test_what_the_runs_cannot_give_is_refused_with_the_choices(runs, options, message):
    with pytest.raises(UserError, match=message):
        command_output(compare, runs[0], *options)


def word_f1_gaps(first, second):
    """Return each example's gap in word F1 between two lists of replies, by the example's id."""

    def f1(row):
        reply, reference = (Counter(word_tokens(text)) for text in (row.prediction, row.reference))
        return 200 * (reply & reference).total() / (reply.total() + reference.total())

    return {row.id: f1(row) - f1(other) for row, other in zip(first, second, strict=True)}


def sorted_gaps(*arguments):
    """Return the gap that `--sort gap` prints for each example, by the example's id."""
    lines = [line for line in csv_lines(*arguments, "--sort", "gap") if line["source"] == "gap"]
    return {re.search(r"example (\S+),", line["example"])[1]: float(line["score"]) for line in lines}


def test_sort_gap_prints_the_largest_wins_and_then_the_largest_losses(runs):
    shown = sorted_gaps(*runs, "--replies", 7, "--metrics", "f1_word,bleu2", "--subset", "novel")
    novel = ([row for row in replies_of(run) if row.novel] for run in (runs[3], runs[0]))
    gaps = word_f1_gaps(*novel)
    ranked = sorted(gaps.values())
    assert list(shown.values()) == pytest.approx([*ranked[:-5:-1], *ranked[:3]], abs=0.05)
    assert shown == pytest.approx({name: gaps[name] for name in shown}, abs=0.05)


def test_sort_gap_fills_up_from_one_direction_and_skips_ties(tmp_path):
    run = made_up_run(tmp_path, dialogues=4)
    rewrite(run, "knn", lambda row: row.reference if row.dialogue == "1" else row.prediction)
    gaps = word_f1_gaps(replies_of(run.path, "knn"), replies_of(run.path))
    assert len(sorted_gaps(run.path, "--replies", 2)) == 2
    assert sorted_gaps(run.path, "--replies", 99, "--metrics", "f1_word").keys() == {
        name for name, gap in gaps.items() if gap
    }
    rewrite(run, "knn", lambda row: row.prediction)
    assert "on no example" in command_output(compare, run.path, "--replies", 2, "--sort", "gap")


def test_a_lower_perplexity_is_a_win(small_run):
    losses = (
        json.loads(small_run.result(f"perplexity {name}").read_text())["en-en"] for name in ("knn", "model")
    )
    knn, model = (np.exp([loss / tokens for loss, tokens in rows]) for rows in losses)
    first, *_ = sorted_gaps(small_run.path, "--replies", 2, "--metrics", "perplexity")
    assert first == replies_of(small_run.path)[np.argmin(knn - model)].id


@needs_chromium
def test_a_browser_chooses_slices_and_sorts_the_replies(runs, lines, tmp_path):
    page = tmp_path / "report.html"
    command_output(compare, *runs, "--slice", "turn,act", "--metrics", "f1_word,bleu2", "--html", page)
    plain, planted = replies_of(runs[0]), replies_of(runs[3])

    def next_option(menu, times=1):
        browser.evaluate(f"document.querySelector({json.dumps(menu)}).focus()")
        browser.press(*["ArrowRight"] * times)

    def assert_table(key, metric, subset):
        expected = by_slice(lines, key, metric, subset=subset)
        assert browser.texts(".slices tbody th") == [*expected, "all"]
        scores = list(map(float, browser.texts(".slices tbody td:nth-child(4)")[:-1]))
        assert scores == pytest.approx([float(line["score"]) for line in expected.values()], abs=0.05)

    def assert_order(gaps, descending):
        shown = [re.search(r"example (\S+),.* gap (\S+)", title) for title in browser.texts("article h4")]
        expected = sorted(gaps.values(), reverse=descending)[:25]
        assert [gaps[found[1]] for found in shown] == pytest.approx(expected)
        assert [float(found[2]) for found in shown] == pytest.approx(expected, abs=0.01)

    with Browser(tmp_path) as browser:
        browser.open(page.as_uri())
        assert_table("turn", "f1_word", "novel")
        next_option("[data-chooses=slice]")
        next_option("#slices + section [data-chooses=metric]")
        assert_table("act", "bleu2", "novel")

        assert not browser.texts("#sort-choices") and "gap" not in browser.texts("article h4")[0]
        next_option("#sort")
        assert_order(word_f1_gaps(planted, plain), descending=True)
        next_option("#sort")
        assert_order(word_f1_gaps(planted, plain), descending=False)
        next_option("#sort-against", 3)  # from plain, past planted and copy
        next_option("#slice", 3)
        gaps = word_f1_gaps(planted, replies_of(runs[0], "parrot"))
        assert_order({name: gap for name, gap in gaps.items() if name.endswith(":3")}, descending=False)

        browser.resize(375, 700)
        assert browser.evaluate("document.documentElement.scrollWidth") == 375
        assert not browser.errors
