"""The study that opens docs/studies.md, and the commands of docs/slices.md, as they are written there."""

import re
from itertools import chain

from retort.commands.compare import compare
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import ROOT, SMALL
from tests.retort.small_studies import study_here


def test_the_manuals_study_runs_and_answers_each_claim(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "studies.md").read_text()
    file, out = tmp_path / "study.yaml", tmp_path / "runs" / "study"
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

    def output_of(command):
        words = (sorted(tmp_path.glob(word)) or [word] for word in command.split())
        return command_output(compare, *chain(*words))

    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^retort compare (.*)", (ROOT / "docs" / "slices.md").read_text(), re.MULTILINE)
    sliced, sorted_by_gap, _ = map(output_of, commands)
    assert "F1-gain by turn" in sliced and re.search("Examples +Plain +With kNN ", sliced)
    assert "tiny + knn" in sorted_by_gap  # the runs of a single row keep their default names
    assert "F1-gain by act" in (tmp_path / "slices.html").read_text("utf-8")

    file.write_text(file.read_text().replace("With kNN", "Retrieval"))
    study_here(file, out, *SMALL, "seeds=0,1", "--report")
    table = compared(*out.glob("runs/*/*"), "--baseline", "tiny + knn")
    assert {line["system"] for line in table.values() if line["kind"] == "trained"} == {"Plain", "Retrieval"}
    assert {line["against"] for line in table.values()} == {"Retrieval", ""}
