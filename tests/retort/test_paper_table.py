import re
import shutil
import subprocess
from statistics import fmean, stdev

import pytest

from retort.commands.compare import compare
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, compared, made_up_run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, tasks = tmp_path_factory.mktemp("runs"), {"data.tasks": ["en-en", "de-en"]}
    seeds = [made_up_run(folder / f"seed={seed}", {"seed": seed, **tasks}, dialogues=21) for seed in (1, 2)]
    return [*seeds, made_up_run(folder / "idea", {"model.name": "idea", **tasks}, quality=0.8, dialogues=21)]


def table(runs, output_format, *options):
    names = ["--name", f"{runs[0].path}=Base_1 & co", "--name", "idea + knn=Ours"]
    chosen = ["--compact", "--metrics", "bleu4,bleu1", "--metrics", "length", "--format", output_format]
    return command_output(compare, *(run.path for run in runs), *chosen, *names, *options)


@pytest.fixture(scope="module")
def terminal(runs):
    return table(runs, "terminal", "--subset", "novel", "--metrics", "bleu2")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return made_up_run(tmp_path_factory.mktemp("small"), dialogues=3)


def test_a_row_for_each_system_with_spread_bold_stars_and_names(runs):
    lines = [
        line for line in table(runs, "markdown", "--subset", "novel").splitlines() if line.startswith("|")
    ]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert header == ["System", "BLEU-4", "BLEU-1", "Length"]
    systems = [
        r"Base\_1 &amp; co",
        r"Base\_1 &amp; co + knn",
        "idea",
        "Ours",
        "copy",
        "parrot",
        "random",
        "constant",
    ]
    size = read_json(runs[0].metrics)["systems"]["model"]["en-en"]["novel"]["n"]
    assert [row[0] for row in rows] == [
        f"*demo en-en, {size} examples*",
        *systems,
        f"*demo de-en, {size} examples*",
        *systems,
    ]
    base, other_seed, best = (
        read_json(run.metrics)["systems"][system]["en-en"]["novel"]["bleu1"]
        for run, system in zip(runs, ("model", "model", "knn"), strict=True)
    )
    assert rows[1][2] == f"{fmean([base, other_seed]):.2f} ± {stdev([base, other_seed]):.2f}"
    assert rows[4][2] == f"**{best:.2f}**†"
    assert [sum("**" in row[column] for row in rows[:9]) for column in (1, 2, 3)] == [1, 1, 0]


def test_a_figure_with_a_mark_lines_up_with_one_without(terminal):
    lines = terminal.splitlines()
    figures = [line for line in lines if line.startswith(("idea", "Ours", "copy", "parrot", "constant"))]
    assert len({line.count("†") for line in figures}) > 1
    assert len({tuple(dot.start() for dot in re.finditer(r"\.", line)) for line in figures}) == 1


def test_the_terminal_and_csv_take_the_same_choices(terminal, small):
    assert "Ours" in terminal and "standard deviation over 2 runs" in " ".join(terminal.split())
    assert {key[3] for key in compared(small.path, "--metrics", "BLEU2, dist2")} == {"bleu2", "dist2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--metrics", "blue4"], "Did you mean bleu4"),
        (["--name", "big=Big"], "The rows are: tiny; "),
        (["--name", "Big"], "OLD=NEW"),
    ],
)
def test_a_mistake_is_named(small, options, message):
    with pytest.raises(UserError, match=message):
        command_output(compare, small.path, *options)


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not on PATH")
def test_the_latex_compiles(runs, tmp_path):
    tables = table(runs, "latex") + command_output(compare, runs[0].path, "--format", "latex")
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{tables}\\end{{document}}\n")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "Overfull \\hbox" not in done.stdout, done.stdout[-2000:]
    assert r"\textbf{" in tables and r"$\pm$" in tables
