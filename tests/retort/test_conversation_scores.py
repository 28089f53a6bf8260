"""How the scores of whole conversations reach metrics.json, tables, findings, claims and searches."""

import gzip
import logging
import shutil
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from rich.console import Console
from scipy import stats

from datamodules.audit.judges import save_training_text
from evaluation.conversations.catalogue import CONVERSATION_METRICS
from evaluation.conversations.conversation import read_conversations
from evaluation.conversations.metric import ConversationMetric, Conversations
from evaluation.conversations.quality import ChatQuality
from evaluation.judge.judge import Judge
from retort.commands.compare import compare
from retort.commands.measure import measure
from retort.reports.charts import turn_charts
from retort.reports.comparison_builder import compare_entries
from retort.reports.entries import Entry, ScoredRun, add_baselines
from retort.reports.findings import findings
from retort.reports.runs import compare_runs, open_results
from retort.reports.summary import print_summary
from retort.reports.sweeps import find_sweeps
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort.run.opening import open_run
from retort.run.score_record import ScoreRecord
from retort.studies.claims import verdicts
from retort.studies.conversations import mean_conversation_score
from retort.studies.runner import StudyRunner
from retort.studies.schema import Claim
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_metrics import write_corpus
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import ROOT, copy_of, eval_here, manuals_ideas, train_here
from tests.retort.small_studies import results, study_file, study_here
from tests.retort.test_llm_judge import completion, server  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_report")

JUDGE = ROOT / "tests" / "retort" / "format_4" / "judge"
BUILT_IN = ["chat_repetition", "chat_echo", "chat_turns_to_loop"]
SELF_CHAT = {"conversations": "self", "conversations.count": 12, "conversations.turns": 3}


@pytest.fixture(scope="module")
def run(shared_folder):
    """Twelve self-chats. Most of their openings are outside the sample of four test examples."""

    def train(folder):
        write_corpus(folder / "corpus", 24)
        data = ["data=custom", f"data.root={folder / 'corpus'}", "data.limit=null", "data.test_examples=4"]
        chats = [f"{key}={value}" for key, value in SELF_CHAT.items()]
        train_here(folder / "run", *data, "knn=none", "decode=sample", "decode.max_tokens=4", *chats)

    return RunFolder(shared_folder("scored conversations", train) / "run")


def scores_of(run, system="model"):
    return read_json(run.metrics)["systems"][system]["en-en"]


def values_of(run, system, name):
    return (
        CONVERSATION_METRICS[name]
        .measure(Conversations(read_conversations(run.conversations(system))))
        .values
    )


def test_metrics_json_has_the_means_of_the_saved_conversations(run):
    for system in ("model", "random"):
        for name in BUILT_IN:
            expected = fmean(values_of(run, system, name))
            scores = [scores_of(run, system)[subset][name] for subset in ("all", "clean", "novel")]
            assert scores == pytest.approx([expected] * 3)
    assert [scores_of(run, "parrot")["novel"][name] for name in BUILT_IN[1:]] == [100, 0]
    assert scores_of(run, "constant")["novel"]["chat_turns_to_loop"] == 1
    people = read_json(run.metrics)["references"]["en-en"]["novel"]
    assert people["chat_echo"] == fmean(values_of(run, "people", "chat_echo"))
    assert "chat_turns_to_loop" not in people


def test_a_score_record_has_each_turns_mean_and_no_text(run):
    scores = ScoreRecord.read(run.score_record("constant")).tasks["en-en"].conversations
    assert scores.by_turn["chat_turns_to_loop"] == [100, 0, 0]
    stored = gzip.decompress(run.score_record("constant").read_bytes()).decode()
    texts = [
        message["content"]
        for chat in read_conversations(run.conversations("constant"))
        for message in chat.messages
    ]
    assert not any(text.split()[0] in stored for text in texts) and str(run.path.parent) not in stored


def test_a_record_without_conversations_has_no_key_for_them(small_run):
    """A study names a baseline's record after the hash of its bytes, which must stay as they were."""
    assert b"conversations" not in gzip.decompress(small_run.score_record("parrot").read_bytes())


def test_the_conversation_is_the_unit_of_the_interval(run):
    line = compared(run.path)["en-en", "all", "copy", "chat_repetition"]
    gaps = np.subtract(*(values_of(run, system, "chat_repetition") for system in ("copy", "model")))
    expected = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (line["examples"], float(line["gap"])) == ("12", pytest.approx(gaps.mean()))
    assert float(line["gap_high"]) - float(line["gap_low"]) == pytest.approx(np.ptp(expected), rel=0.1)
    assert np.ptp(expected) > 1


def test_conversations_get_a_table_and_findings_of_their_own(run):
    tables = command_output(compare, run.path, "--format", "markdown").split("### ")[1:]
    assert ["Chat-echo" in table for table in tables].index(True) == len(tables) - 1
    assert (
        "12 self-chats of 3 turns" in tables[-1] and "| people |" in tables[-1] and "BLEU" not in tables[-1]
    )
    chosen = command_output(compare, run.path, "--format", "markdown", "--compact", "--metrics", "chat_echo")
    assert chosen.count("###") == 1 and "| System | Chat-echo |" in chosen
    with pytest.raises(UserError, match="need a metric of single replies"):
        command_output(compare, run.path, "--slice", "turn", "--metrics", "chat_echo")
    console = Console(width=100)
    with console.capture() as summary:
        print_summary(run, console)
    assert (
        "tiny loops in some of its self-chats of 3 turns" in summary.get()
        and "task   conversations" in summary.get()
    )


def test_other_openings_are_in_no_subset_and_are_not_compared(run, tmp_path):
    (tmp_path / "openings.txt").write_text("".join(f"hello number {number}\n" for number in range(12)))
    other = eval_here(
        run.path,
        tmp_path / "other",
        "decode.temperature=2",
        f"conversations.openings={tmp_path / 'openings.txt'}",
    )
    assert [subset for subset, scores in scores_of(other).items() if "chat_echo" in scores] == ["all"]
    lines = [line for line in compared(run.path, other.path).values() if line["kind"] == "trained"]
    assert {bool(line["gap"]) for line in lines if line["metric"] == "chat_echo"} == {False}
    assert len({line["slice"] for line in lines if line["metric"] == "chat_echo"}) == 2
    assert len({line["system"] for line in lines if line["metric"] == "f1_gain"}) == 2
    assert "Do not compare scores between those tables" in command_output(
        compare, run.path, other.path, "--format", "markdown"
    )


def test_a_swept_setting_is_plotted_against_the_scores_of_conversations(run):
    first, second = row(run, "A", 5), row(run, "B", 20)
    first.settings, second.settings = {"decode.top_p": 0.9}, {"decode.top_p": 0.5}
    sweep = find_sweeps([comparison_of(first, second)], "decode.top_p")[-1]
    assert list(sweep.metric_titles(["bleu2"])) == BUILT_IN and "self-chats" in sweep.title
    (points,) = sweep.series.values()
    scores = [points[value].scores["chat_repetition"].value for value in sweep.values]
    assert scores == pytest.approx([20, 5], abs=1)


def test_measure_adds_a_judges_and_a_users_scores_to_finished_conversations(
    run,
    small_run,
    server,  # noqa: F811
    tmp_path,
    caplog,
):
    caplog.set_level(logging.INFO)
    copied = copy_of(run, tmp_path / "run")
    server.answer = lambda request: completion("2" if "both A and B" in str(request) else "0")
    with manuals_ideas(tmp_path) as ideas:
        words = ["--config-dir", ideas, *server.settings[1:], f"metrics.coherence.judge={JUDGE}"]
        printed = command_output(measure, copied.path, "metrics=coherence,llm_judge,chat_questions", *words)
        with pytest.raises(UserError, match=r"chat_questions scores conversations, and .* has none"):
            command_output(measure, small_run.path, "--config-dir", ideas, "metrics=chat_questions")
    announced = [line for line in caplog.messages if line.startswith("Making")]
    assert announced == [f"Making {len(server.requests)} calls to m at {server.url}."]
    scores = scores_of(copied, "random")["all"]
    # This judge lacks its training text, so no opening is known to be novel for it.
    assert "chat_quality" not in scores_of(copied, "random")["novel"]
    assert (scores["llm_judge"], scores["chat_llm_judge"], scores["chat_questions"]) == (0, 2, 0)
    assert scores["chat_echo"] == scores_of(run, "random")["novel"]["chat_echo"]
    judge = ChatQuality(Judge.open(JUDGE)[0], ["en-en"], "")
    expected = judge.measure(Conversations(read_conversations(copied.conversations("random")))).values
    assert scores["chat_quality"] == pytest.approx(fmean(expected))
    assert all(title in printed for title in ("Chat-quality", "Chat-LLM", "Chat-asks"))
    assert compared(copied.path)["en-en", "all", "parrot", "chat_quality"]["gap_low"]


def test_chat_quality_leaves_out_the_dialogues_that_its_judge_was_trained_on(run, tmp_path):
    copied = copy_of(run, tmp_path / "run")
    judge = shutil.copytree(ROOT / "tests" / "retort" / "format_5" / "judge", tmp_path / "judge")
    dialogues, chats = (
        open_run(run.path).corpus.splits["test"],
        read_conversations(run.conversations("model")),
    )
    save_training_text([dialogues[int(chat.dialogue)] for chat in chats[:2]], judge / "corpus.jsonl.gz")
    command_output(measure, copied.path, "metrics=coherence", f"metrics.coherence.judge={judge}")
    metric, table = ChatQuality(Judge.open(judge)[0], ["en-en"], ""), compared(copied.path)
    seen = read_json(copied.metrics)["metrics"]["coherence"]["seen"]
    novel = [position for position, chat in enumerate(chats) if chat.dialogue not in seen]
    assert novel[0] >= 2
    for system, label in {"model": "tiny", "people": "people"}.items():
        values = metric.measure(Conversations(read_conversations(run.conversations(system)))).values
        stored = scores_of(copied) if system == "model" else read_json(copied.metrics)["references"]["en-en"]
        assert fmean(values) != pytest.approx(fmean(np.take(values, novel)), abs=1e-2)
        for subset, kept in {"all": values, "novel": np.take(values, novel)}.items():
            expected = pytest.approx(fmean(kept), abs=1e-3)
            assert stored[subset]["chat_quality"] == expected
            assert float(table["en-en", subset, label, "chat_quality"]["score"]) == expected
        assert stored["novel"]["chat_echo"] == stored["all"]["chat_echo"]
    record = ScoreRecord.read(copied.score_record("model"))
    by_turn = record.tasks["en-en"].conversations.by_turn["chat_quality"]
    of_novel = metric.measure(Conversations(chats[position] for position in novel))
    assert by_turn == pytest.approx(of_novel.by_turn, abs=1e-3)
    assert any(f"behind {12 - len(novel)} of the 12 en-en conversations" in note for note in record.notes)


def test_a_users_turn_title_reaches_its_chart(run, tmp_path):
    copied = copy_of(run, tmp_path / "run")
    (tmp_path / "ideas" / "metrics").mkdir(parents=True)
    (tmp_path / "ideas" / "metrics" / "titled.yaml").write_text(f"titled: {{_target_: {__name__}.Titled}}")
    command_output(measure, copied.path, "--config-dir", tmp_path / "ideas", "metrics=titled")
    (comparison,) = compare_runs(open_results([copied.path]))[0].conversations
    comparison.shown = ["titled"]
    assert list(turn_charts(comparison)) == ["Characters per turn"]


class Titled(ConversationMetric):
    turn_title = "Characters per turn"

    def turn_values(self, conversations):
        return [list(map(len, conversation.replies)) for conversation in conversations]


def row(run, name, repetition, seeds=(0, 1, 2), **setup):
    """A row whose seeds are copies of the run, with about this `chat_repetition` and this setup."""
    records = open_results([run.path])[0].records
    runs = []
    for seed in seeds:
        noise = np.random.default_rng([seed, repetition]).uniform(-1, 1, 12)
        task = records["model"].tasks["en-en"]
        scores = replace(
            task.conversations,
            setup=replace(task.conversations.setup, **setup),
            values=task.conversations.values | {"chat_repetition": (repetition + noise).tolist()},
        )
        tasks = {"en-en": replace(task, conversations=scores)}
        record = replace(records["model"], seed=seed, model=f"{name} {seed}", tasks=tasks)
        baselines = {} if setup else {name: records[name] for name in record.baselines}
        runs.append(ScoredRun(record, baselines, run.path))
    return Entry(name, "en-en", runs)


def comparison_of(*rows):
    return compare_entries([*rows, *add_baselines(rows)], rows[0], {})


def verdict(*rows, **claim):
    claim = Claim.model_validate({"better": "A", "than": "B", "in": "chat_repetition"} | claim)
    (answer,) = verdicts([claim], [comparison_of(*rows)])
    return answer


def test_claims_and_findings_cover_conversations(run):
    varied, repetitive = row(run, "A", 5), row(run, "B", 20)
    answer = verdict(varied, repetitive)
    assert (answer.verdict, answer.subset, answer.gap) == ("supported", "novel", pytest.approx(-15, abs=1))
    assert verdict(varied, than="parrot").verdict == "supported"
    assert verdict(varied, repetitive, subset="leaked").gap is None
    claims = [finding.claim for finding in findings(comparison_of(varied, repetitive))]
    assert "B does worse than A in self-chats of 3 turns" in claims
    # A constant reply repeats only its third turn.
    assert verdict(row(run, "A", 60), row(run, "B", 90)).verdict == "unranked"
    from_file = [row(run, name, level, are_novel=False) for name, level in (("A", 5), ("B", 20))]
    assert (verdict(*from_file).verdict, verdict(*from_file).subset) == ("supported", "all")


@pytest.mark.parametrize("change", [{"turns": 4}, {"partner": "a model"}, {"openings": "others"}])
def test_a_claim_needs_the_same_openings_turns_and_partner(run, change):
    answer = verdict(row(run, "A", 5), row(run, "B", 20, **change))
    assert (answer.verdict, answer.gap) == ("undecided", None) and "same openings" in answer.advice
    # A claim is not tested on the seeds that happen to match, either.
    mixed = Entry("B", "en-en", [*row(run, "B", 20, [0, 1]).runs, *row(run, "B", 20, [2], **change).runs])
    assert verdict(row(run, "A", 5), mixed).gap is None


def conversation_study(folder, rows, **content):
    write_corpus(folder / "corpus", 24, valid_dialogues=40)
    data = {"data": "custom", "data.root": str(folder / "corpus"), "data.limit": None}
    settings = data | SELF_CHAT | {"knn": "none", "decode": "sample", "decode.max_tokens": 4}
    return study_file(folder, settings=settings, rows=rows, **content)


def test_a_study_refuses_a_claim_about_unlike_conversations_before_it_runs(tmp_path):
    claim = {"better": "A", "than": "B", "in": "chat_echo"}
    file = conversation_study(tmp_path, {"A": {}, "B": {"conversations.turns": 5}}, claims=[claim])
    with pytest.raises(UserError, match=r"A, seed=0 and B, seed=0 differ in their `conversations` settings"):
        study_here(file, tmp_path / "out")


def test_candidates_converse_only_to_be_ranked_and_never_from_the_tested_openings(tmp_path):
    (tmp_path / "openings.txt").write_text("hello\n")
    judge = {"metrics": "coherence", "metrics.coherence.judge": str(JUDGE)}
    settings = judge | {"conversations.openings": str(tmp_path / "openings.txt")}
    grid = {"decode.temperature": [0.5, 2]}
    rows = {by: settings | {"search": grid | {"by": by}} for by in ("chat_quality", "f1_gain")}
    runner = StudyRunner(str(conversation_study(tmp_path, rows)), {}, tmp_path / "out", None)
    by_chats, by_replies = (search.runs[0].values for search in runner.searches)
    assert (by_chats["conversations"]["name"], by_chats["conversations"]["openings"]) == ("self", None)
    assert (list(by_chats["metrics"]), by_replies["metrics"]) == (["coherence"], {})
    assert by_replies["conversations"]["name"] == "none"
    assert all(run.values["conversations"]["openings"] for run in runner.runs)


def test_a_candidates_score_is_the_mean_over_its_seeds(run):
    seeds = [scored.record for scored in row(run, "A", 5, [0]).runs + row(run, "A", 25, [1]).runs]
    assert mean_conversation_score(seeds, seeds[0], "chat_repetition") == pytest.approx(15, abs=1)
    with pytest.raises(UserError, match="differ in their openings, turns or partner"):
        mean_conversation_score(seeds, row(run, "B", 5, turns=9).records[0], "chat_repetition")


@pytest.mark.release
def test_a_study_searches_by_conversations_and_tests_a_claim_about_them(tmp_path):
    rows = {
        "Greedy": {"decode": "greedy"},
        "Sampled": {"search": {"decode.temperature": [0.01, 5], "by": "chat_repetition"}},
    }
    claim = {"better": "Sampled", "than": ["Greedy", "parrot"], "in": "chat_repetition"}
    metrics = ["f1_gain", "chat_repetition"]
    file = conversation_study(tmp_path, rows, seeds=[0, 1], claims=[claim], metrics=metrics)
    summary, _ = study_here(file, tmp_path / "out")
    tested = [RunFolder(path) for path in sorted((tmp_path / "out" / "runs" / "Sampled").iterdir())]
    assert read_config(tested[0].config)["decode"]["temperature"] == 5
    expected = fmean(fmean(values_of(run, "model", "chat_repetition")) for run in tested)
    line = results(tmp_path / "out")["en-en", "all", "Sampled", "chat_repetition"]
    assert float(line["score"]) == pytest.approx(expected)
    assert summary["claims"][1]["verdict"] == "supported" and summary["claims"][0]["gap"] < 0
    assert "12 self-chats of 3 turns" in (tmp_path / "out" / "tables.md").read_text()
    # The kept scores are enough for the same verdicts.
    shutil.rmtree(tmp_path / "out" / "runs")
    assert study_here(file, tmp_path / "out", "--report")[0]["claims"] == summary["claims"]
