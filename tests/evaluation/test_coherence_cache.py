"""A study measures the same baseline replies in every run, and the judge scores them only once."""

from types import SimpleNamespace

from evaluation.judge.judge import Judge
from evaluation.learned.coherence import Coherence, CoherenceOptions
from tests.retort.real_runs import ROOT

OPTIONS = CoherenceOptions(str(ROOT / "tests" / "retort" / "format_4" / "judge"))


def test_replies_that_another_run_has_measured_are_not_judged_again(tmp_path, monkeypatch):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))
    replies = [SimpleNamespace(utterances=["Is it far?"], prediction="No, Tom.")]
    first = Coherence(OPTIONS)
    assert first.values(replies) == (expected := first.judge.scores([["Is it far?"]], ["No, Tom."]))
    monkeypatch.delattr(Judge, "scores")
    assert Coherence(OPTIONS).values(replies) == expected
