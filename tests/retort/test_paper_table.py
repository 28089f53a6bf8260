import re
import shutil
import subprocess
from statistics import fmean, stdev

import pytest

from retort.commands.compare import compare
from retort.reports.latex import latex
from retort.reports.layout import Grid, Line
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, compared, made_up_run, rewrite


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


@pytest.mark.parametrize("layout", [[], ["--compact"]])
def test_only_the_best_trained_system_is_bold_in_every_format(tmp_path, layout):
    run = made_up_run(tmp_path / "run", dialogues=3, leaked_every=0)
    rewrite(run, "model", lambda _: "wrong")
    rewrite(run, "copy", lambda row: row.reference)
    scores, page = compared(run.path), tmp_path / "report.html"
    best, copy = (
        float(scores["en-en", "novel", system, "bleu1"]["score"]) for system in ("tiny + knn", "copy")
    )
    assert 0 < best < copy
    options = [
        run.path,
        *layout,
        "--subset",
        "novel",
        "--metrics",
        "bleu1,length",
        "--html",
        page,
        "--format",
    ]
    assert re.findall(r"\*\*(.*?)\*\*", command_output(compare, *options, "markdown")) == [f"{best:.2f}"]
    assert re.findall(r"\\textbf{(.*?)}", command_output(compare, *options, "latex")) == [f"{best:.2f}"]
    assert re.findall("<td><b>(.*?)</b>", page.read_text("utf-8")) == [f"{best:.2f}"]


def test_a_lone_system_is_not_bold(tmp_path):
    run = made_up_run(tmp_path, {"knn.name": "none"}, dialogues=3)
    text = command_output(compare, run.path, "--compact", "--format", "latex")
    assert r"\textbf" not in text and "Bold" not in text


def test_latex_headers_show_each_metrics_direction(small):
    text = command_output(compare, small.path, "--metrics", "bleu1,length", "--format", "latex")
    assert r"System & BLEU-1 $\uparrow$ & Length \\" in text and "higher is better" in text
    text = latex([Grid("Loss", ["System", "Perplexity"], [], higher_is_better={1: False})], [])
    assert r"Perplexity $\downarrow$" in text and "lower is better" in text and "higher" not in text


def test_each_latex_table_has_a_unique_label():
    titles = ["demo en-en, 1,200 novel examples", "demo en-en, 9 novel examples", "A_b}", "好", "你"]
    text = latex([Grid(title, ["System"], []) for title in titles], [])
    assert re.findall(r"\\label{tab:(.*)}", text) == [
        *["demo-en-en-novel", "demo-en-en-novel-2"],
        *["a-b", "results", "results-2"],
    ]


def test_a_wide_latex_table_is_split_and_keeps_each_cell_with_its_column():
    header = ["System", *(f"M{column}" for column in range(1, 13))]
    line = Line(["Ours", *(f"{column}.00 ± 0.50" for column in range(1, 13))], bold=[12], marks={12: "*"})
    text = latex([Grid("Scores", header, [line], higher_is_better={12: False})], [])
    parts = text.split(r"\begin{table*}")[1:]
    assert len(parts) == 3 and all("\nOurs & " in part for part in parts)
    assert re.findall(r"M\d+", text) == header[1:] and "Scores (part 3 of 3)" in parts[2]
    assert r"M12 $\downarrow$" in parts[2] and r"\textbf{12.00 $\pm$ 0.50}\rlap{$^{*}$}" in parts[2]


SENTENCE = "A rather long sentence that has to wrap. " * 3
WORDY = [
    Grid("Names", ["System", "BLEU-1"], [Line([SENTENCE, "1.00"])]),
    Grid("Text", ["Claim", "p", "Verdict"], [Line([SENTENCE, "0.012", SENTENCE * 2])] * 2, is_numeric=False),
]


def test_long_text_wraps_within_a_latex_line():
    names, text = re.findall(r"\\begin{tabular}{(.*)}", latex(WORDY, []))
    assert re.fullmatch(r"p{0\.\d+\\linewidth}r", names)
    claim, verdict = map(float, re.fullmatch(r"p{(.*)\\linewidth}lp{(.*)\\linewidth}", text).groups())
    assert claim < verdict and claim + verdict < 0.9


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not on PATH")
def test_the_latex_compiles_and_hardly_shrinks(runs, tmp_path):
    tables = table(runs, "latex") + command_output(compare, runs[0].path, "--format", "latex")
    tables += latex(WORDY, [])
    start = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\let\shrink\resizebox"
        r"\renewcommand\resizebox[3]{\sbox0{#3}\typeout{table width: \the\wd0}\shrink{#1}{#2}{#3}}"
        r"\begin{document}"
    )
    (tmp_path / "paper.tex").write_text(f"{start}\n{tables}\\end{{document}}\n")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "Overfull \\hbox" not in done.stdout, done.stdout[-2000:]
    assert r"\textbf{" in tables and r"$\pm$" in tables
    widths = list(map(float, re.findall(r"table width: ([\d.]+)pt", done.stdout)))
    assert len(widths) == tables.count(r"\label") and max(widths) < 400  # NeurIPS has lines of 397 points
