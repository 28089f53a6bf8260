import io
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from retort.reports.summary import print_summary
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import made_up_run, with_awkward_reply


def summary_of(folder, width=80):
    output = io.StringIO()
    print_summary(folder, Console(file=output, width=width))
    return output.getvalue()


def test_every_score_of_every_subset_is_shown_whole(tmp_path):
    folder = made_up_run(tmp_path, {"data.tasks": ["en-en", "en-zh"]}, notes=["Made-up data."])
    text = summary_of(folder, width=86)
    rows = [line.split() for line in text.splitlines()]
    metrics = read_json(folder.metrics)
    for system, tasks in {**metrics["systems"], "reference": metrics["references"]}.items():
        for subsets in tasks.values():
            for scores in subsets.values():
                shown = [f"{value:.2f}".replace("100.00", "100.0") for value in list(scores.values())[1:]]
                assert [system, *shown] in rows
    assert [row for row in rows if row in (["all"], ["clean"])] == [["all"], ["clean"]] * 2
    narrow = summary_of(folder)
    assert max(map(cell_len, narrow.splitlines())) <= 80 and "…" not in narrow and narrow.count("wrong") >= 2
    assert "Note: Made-up data." in text


@pytest.mark.parametrize(("leaked_every", "title"), [(0, "all = clean"), (1, "none clean")])
def test_a_missing_subset_is_named(tmp_path, leaked_every, title):
    assert title in summary_of(made_up_run(tmp_path, {"knn.name": "none"}, leaked_every=leaked_every))


def test_replies_stay_text(tmp_path):
    text = summary_of(made_up_run(tmp_path, edit=with_awkward_reply, notes=["[/oops]"]))
    assert r"<script>alert(1)</script> =1+1 50% & $x_1$ [bold]a[/] :smile: \x1b[2J | b" in " ".join(
        text.split()
    )
    assert "\x1b" not in text
    assert "[/oops]" in text


def test_an_empty_reply_is_shown_as_such(tmp_path):
    assert "(empty)" in summary_of(made_up_run(tmp_path, edit=lambda row: replace(row, prediction="")))


def test_an_unfinished_run_is_refused(tmp_path):
    folder = made_up_run(tmp_path)
    folder.metrics.unlink()
    with pytest.raises(UserError, match="has not finished"):
        summary_of(folder)
