"""The study that opens docs/studies.md, as it is written there."""

import re

from tests.retort.real_runs import ROOT, SMALL
from tests.retort.small_studies import study_here


def test_the_manuals_study_runs_and_answers_each_claim(tmp_path):
    page = (ROOT / "docs" / "studies.md").read_text()
    file, out = tmp_path / "study.yaml", tmp_path / "out"
    file.write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    summary, started = study_here(file, out, *SMALL, "seeds=0,1")
    assert len(started) == 4
    assert [(verdict["than"], verdict["metric"], verdict["subset"]) for verdict in summary["claims"]] == [
        ("copy", "f1_gain", "novel"),
        ("Plain", "f1_gain", "novel"),
        ("Plain", "perplexity", "leaked"),
    ]
    plain, with_knn = (out / "runs" / row / "seed=0/checkpoints/best.ckpt" for row in ("Plain", "With_kNN"))
    assert plain.samefile(with_knn)
