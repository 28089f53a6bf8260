"""Metrics whose values are known, and a small corpus to use them on."""

import json

import numpy as np

from evaluation.metric import Metric


class Grade(Metric):
    """Reads a reply's last word as its grade. Any other reply gets none, as from a judge that refuses it."""

    title, value_range = "Grade", (0, 2)

    def values(self, replies):
        return [{"bad": 0, "fair": 1, "good": 2}.get(row.prediction.split()[-1]) for row in replies]


def with_grade(folder):
    """Return the words that add `Grade` to a command."""
    (folder / "ideas" / "metrics").mkdir(parents=True)
    (folder / "ideas" / "metrics" / "grade.yaml").write_text(f"grade:\n  _target_: {__name__}.Grade\n")
    return ["--config-dir", folder / "ideas", "metrics=grade"]


def write_corpus(folder, test_dialogues):
    """Write dialogues of three turns of random words, and return the test split's responses."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghé"), 5)) for _ in range(60)]

    def dialogues(count):
        return [[" ".join(random.choice(words, 6)) for _ in range(3)] for _ in range(count)]

    test = dialogues(test_dialogues)
    splits = {"train": dialogues(30), "valid": dialogues(4), "test": test}
    folder.mkdir()
    for name, split in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in split))
    return [turn for dialogue in test for turn in dialogue[1:]]
