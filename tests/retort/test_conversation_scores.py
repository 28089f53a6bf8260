"""How the scores of whole conversations reach metrics.json, tables, findings, claims and searches."""

import gzip
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from rich.console import Console
from scipy import stats

from evaluation.conversations.catalogue import CONVERSATION_METRICS
from evaluation.conversations.conversation import read_conversations
from evaluation.conversations.metric import Conversations
from evaluation.conversations.quality import ChatQuality
from evaluation.judge.judge import Judge
from retort.commands.compare import compare
from retort.commands.measure import measure
from retort.reports.comparison import compare_entries
from retort.reports.entries import Entry, ScoredRun, add_baselines
from retort.reports.findings import findings
from retort.reports.runs import open_results
from retort.reports.summary import print_summary
from retort.run.folder import RunFolder
from retort.run.score_record import ScoreRecord
from retort.studies.claims import verdicts
from retort.studies.spec import Claim
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_metrics import write_corpus
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import ROOT, copy_of, eval_here, manuals_ideas, train_here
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
    console = Console(width=100)
    with console.capture() as summary:
        print_summary(run, console)
    assert "of its self-chats of 3 turns" in summary.get() and "task   conversations" in summary.get()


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


def test_measure_adds_a_judges_and_a_users_scores_to_finished_conversations(run, small_run, server, tmp_path):  # noqa: F811
    copied = copy_of(run, tmp_path / "run")
    server.answer = lambda request: completion("2" if "both A and B" in str(request) else "0")
    with manuals_ideas(tmp_path) as ideas:
        words = ["--config-dir", ideas, *server.settings[1:], f"metrics.coherence.judge={JUDGE}"]
        printed = command_output(measure, copied.path, "metrics=coherence,llm_judge,chat_questions", *words)
        with pytest.raises(UserError, match=r"chat_questions scores conversations, and .* has none"):
            command_output(measure, small_run.path, "--config-dir", ideas, "metrics=chat_questions")
    scores = scores_of(copied, "random")["novel"]
    assert (scores["llm_judge"], scores["chat_llm_judge"], scores["chat_questions"]) == (0, 2, 0)
    assert scores["chat_echo"] == scores_of(run, "random")["novel"]["chat_echo"]
    judge = ChatQuality(Judge.open(JUDGE)[0], ["en-en"], "")
    expected = judge.measure(Conversations(read_conversations(copied.conversations("random")))).values
    assert scores["chat_quality"] == pytest.approx(fmean(expected))
    assert all(title in printed for title in ("Chat-quality", "Chat-LLM", "Chat-asks"))
    assert compared(copied.path)["en-en", "all", "parrot", "chat_quality"]["gap_low"]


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
