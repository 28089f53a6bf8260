"""Metrics whose values are known, and a small corpus to use them on."""

import json
from typing import ClassVar
from unittest.mock import patch

import numpy as np

from evaluation.metric import Metric
from retort.reports.html import write_run_report
from retort.run.stage import Stage


class Grade(Metric):
    """Reads a reply's last word as its grade. Any other reply gets none, as from a judge that refuses it."""

    title, value_range = "Grade", (0, 2)

    def values(self, replies):
        return [{"bad": 0, "fair": 1, "good": 2}.get(row.prediction.split()[-1]) for row in replies]


class UntestedGrade(Grade):
    tested = False


class Letters(Metric):
    """Counts a reply's letters, and notes each system's task that it is asked to score."""

    scored: ClassVar[list[str]] = []

    def values(self, replies):
        self.scored.append(replies[0].task)
        return [len(row.prediction) for row in replies]


class Openings(Stage):
    """Scores whole dialogues: each of the first eleven gets the length of its first reply."""

    needs = ("test model", "test parrot")
    publishes = ("opening",)

    def run(self, run):
        firsts = {}
        for row, example in enumerate(run.predictions("model")):
            firsts.setdefault(example.dialogue, row)
        return list(firsts.values())[:11]

    def publish(self, run, scores):
        rows = run.result(self.name)
        for system in ("model", "parrot"):
            lengths = [len(scores.predictions[system][row].prediction) for row in rows]
            scores.add("opening", system, lengths, rows, title="Opening", value_range=(0, 1000))
        scores.warn("sample", "model", "Only eleven dialogues were held.")


def with_grade(folder):
    """Return the words that add `Grade` to a command."""
    (folder / "ideas" / "metrics").mkdir(parents=True)
    (folder / "ideas" / "metrics" / "grade.yaml").write_text(f"grade:\n  _target_: {__name__}.Grade\n")
    return ["--config-dir", folder / "ideas", "metrics=grade"]


def report_text(run):
    """Write the run's report, without rendering its charts, and return the page."""
    with patch("matplotlib.figure.Figure.savefig"):
        write_run_report(run)
    return run.report.read_text(encoding="utf-8")


def write_corpus(folder, test_dialogues, valid_dialogues=4):
    """Write dialogues of three turns of random words, and return the test split's responses."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghé"), 5)) for _ in range(60)]

    def dialogues(count):
        return [[" ".join(random.choice(words, 6)) for _ in range(3)] for _ in range(count)]

    test = dialogues(test_dialogues)
    splits = {"train": dialogues(30), "valid": dialogues(valid_dialogues), "test": test}
    folder.mkdir()
    for name, split in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in split))
    return [turn for dialogue in test for turn in dialogue[1:]]
