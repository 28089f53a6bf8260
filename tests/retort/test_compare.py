import re
from dataclasses import replace
from statistics import fmean, stdev

import pytest
from rich.cells import cell_len
from rich.console import Console

from evaluation.predictions import read_predictions, write_predictions
from retort.commands.compare import compare
from retort.reports.formats import TerminalTable
from retort.reports.layout import Grid, Line
from retort.reports.runs import open_results
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from seed_splits import false_alarms
from tests.retort.made_up_runs import add_systems, command_output, compared, made_up_run, rewrite

NO_KNN = {"knn.name": "none"}


def systems_of(table):
    return list(dict.fromkeys(system for _, _, system, _ in table))


def stored(folder, system, subset, metric):
    return read_json(folder.metrics)["systems"][system]["en-en"][subset][metric]


def test_one_run_gives_its_stored_scores_inside_their_intervals(tmp_path):
    run = made_up_run(tmp_path, {"data.tasks": ["en-en", "de-en"]}, dialogues=30)
    table = compared(run.path)
    assert systems_of(table) == ["tiny", "tiny + knn", "copy", "parrot", "random", "constant", "reference"]
    for task, subsets in read_json(run.metrics)["systems"]["knn"].items():
        for subset, scores in subsets.items():
            scores.pop("n")
            for metric, value in scores.items():
                line = table[task, subset, "tiny + knn", metric]
                assert float(line["score"]) == pytest.approx(value)
                if metric.startswith(("bleu", "dist", "f1")):
                    assert float(line["low"]) < value < float(line["high"])
                    assert line["against"] == "tiny"


def test_seeds_share_a_row_with_mean_and_spread(tmp_path):
    runs = [
        made_up_run(tmp_path / f"{seed}", {"seed": seed, "trainer.devices": seed + 1}) for seed in range(3)
    ]
    line = compared(*(run.path for run in runs), runs[0].path)["en-en", "clean", "tiny", "bleu2"]
    values = [stored(run, "model", "clean", "bleu2") for run in runs]
    assert (int(line["runs"]), float(line["score"]), float(line["sd"])) == pytest.approx(
        (3, fmean(values), stdev(values))
    )


def test_one_model_under_two_knn_settings_is_one_model_row(tmp_path):
    table = compared(*(made_up_run(tmp_path / name, {"knn.name": name}).path for name in ("tuned", "paper")))
    assert systems_of(table)[:3] == ["tiny", "tiny + knn (tuned)", "tiny + knn (paper)"]
    assert table["en-en", "all", "tiny", "bleu2"]["runs"] == "1"
    table = compared(tmp_path / "tuned", tmp_path / "paper", "--baseline", "tiny + knn (paper)")
    assert table["en-en", "all", "tiny + knn (tuned)", "bleu2"]["against"] == "tiny + knn (paper)"


def test_a_table_has_no_empty_row_and_no_dash_in_an_interval(tmp_path):
    options = [made_up_run(tmp_path / "run").path, "--format", "markdown", "--html", tmp_path / "a.html"]
    text = command_output(compare, *options, "--metrics", "f1_gain")
    assert re.search(r"\*CI\* \| \*-[\d.]+ to -?[\d.]+\*", text) and "| reference" not in text
    assert 'scope="row">reference' not in (tmp_path / "a.html").read_text("utf-8")
    assert "| reference" in command_output(compare, *options, "--metrics", "f1_gain,dist2")


def test_a_gain_over_the_chosen_baseline_is_significant(tmp_path):
    strong = made_up_run(tmp_path / "strong", {**NO_KNN, "model.name": "hdld"}, quality=0.8)
    weak = made_up_run(tmp_path / "weak", {**NO_KNN, "model.name": "transformer"}, quality=0.2)
    table = compared(strong.path, "--baseline", weak.path)
    assert table["en-en", "all", "hdld", "bleu2"]["against"] == "transformer"
    assert float(table["en-en", "all", "hdld", "bleu2"]["p"]) < 0.01
    assert table["en-en", "all", "transformer", "bleu2"]["p"] == ""


def seeds_of(folder, name, qualities, first_seed=0, settings=NO_KNN):
    """Make runs of one config, whose seeds had this luck."""
    return [
        made_up_run(
            folder / f"{name}{seed}",
            {"model.name": name, "seed": seed, **settings},
            quality=quality,
            dialogues=30,
        ).path
        for seed, quality in enumerate(qualities, start=first_seed)
    ]


def test_the_luck_of_seeds_is_no_difference_between_methods(tmp_path):
    runs = [*seeds_of(tmp_path, "one", [0.2, 0.3, 0.55]), *seeds_of(tmp_path, "other", [0.35, 0.6, 0.7], 3)]
    line = compared(*runs)["en-en", "all", "other", "f1_word"]
    assert float(line["p"]) > 0.05
    assert float(line["gap_low"]) < 0 < float(line["gap_high"]) and (line["compares"], line["mark"]) == (
        "methods",
        "",
    )
    counts = false_alarms(open_results(runs[:2] + runs[4:]))
    assert (counts["splits"], counts["findings"]) == (3, 3) and counts["starred"] <= 0.05 * counts["tests"]


def test_knn_is_paired_with_its_own_checkpoints_seed_by_seed(tmp_path):
    """Its gain is steady, and far smaller than the seeds differ by."""
    runs = seeds_of(tmp_path, "tiny", [0.1, 0.45, 0.8], settings={})
    for folder in map(RunFolder, runs):
        rows = read_predictions(folder.predictions("model"))
        for system, last_word in [
            ("model", lambda _: "wrong"),
            ("knn", lambda row: row.reference.split()[-1]),
        ]:
            replies = [
                replace(row, prediction=" ".join([*row.prediction.split()[:3], last_word(row)]))
                for row in rows
            ]
            write_predictions(folder.predictions(system), replies)
    line = compared(*runs)["en-en", "all", "tiny + knn", "f1_word"]
    unpaired_margin = 2.776 * float(line["sd"]) * (2 / 3) ** 0.5  # t with four degrees of freedom
    assert float(line["gap"]) < unpaired_margin and line["mark"] == "*"


def test_p_is_corrected_for_the_rows_of_its_column(tmp_path):
    table = compared(made_up_run(tmp_path, dialogues=30).path)
    column = [
        line
        for (_, subset, _, name), line in table.items()
        if (subset, name) == ("all", "dist1") and line["p"]
    ]
    smallest = min(column, key=lambda line: float(line["p_uncorrected"]))
    assert len(column) == 5 and float(smallest["p"]) == pytest.approx(
        5 * float(smallest["p_uncorrected"]), abs=0
    )


@pytest.mark.parametrize("output_format", ["terminal", "markdown", "latex"])
def test_an_empty_subset_gets_a_sentence(tmp_path, output_format):
    run = made_up_run(tmp_path / "run", leaked_every=0)
    options = [
        "--subset",
        "leaked",
        "--metrics",
        "bleu2",
        "--format",
        output_format,
        "--html",
        tmp_path / "a.html",
    ]
    assert "demo en-en has no leaked test examples." in command_output(compare, run.path, *options)


def test_corpora_get_tables_of_their_own(tmp_path):
    demo, custom = (
        made_up_run(tmp_path / "a"),
        made_up_run(tmp_path / "b", {"data.name": "custom"}, dialogues=9),
    )
    text = command_output(compare, demo.path, custom.path, "--subset", "clean", "--format", "markdown")
    assert [
        re.sub(r"\d+ | examples.*", "", line) for line in text.splitlines() if line.startswith("###")
    ] == [
        "### demo en-en, clean",
        "### custom en-en, clean",
    ]


def test_all_is_never_shown_without_clean(tmp_path):
    table = compared(made_up_run(tmp_path).path, "--subset", "all")
    assert {subset for _, subset, _, _ in table} == {"all", "clean", "novel"}


@pytest.mark.parametrize("leaked_every", [0, 3])
def test_a_deduplicated_run_is_compared_on_the_original_clean_subset(tmp_path, leaked_every):
    usual = made_up_run(tmp_path / "usual")
    deduplicated = made_up_run(tmp_path / "deduplicated", {"data.dedupe": True}, leaked_every=leaked_every)
    table = compared(deduplicated.path, usual.path)
    line = table["en-en", "clean", "tiny data.dedupe=true", "bleu2"]
    assert int(line["examples"]) == stored(usual, "model", "clean", "n")
    assert float(line["score"]) == pytest.approx(stored(usual, "model", "clean", "bleu2"))
    copies = ["copy"] if leaked_every else ["copy data.dedupe=true", "copy data.dedupe=false"]
    assert [system for system in systems_of(table) if system.startswith("copy")] == copies


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"data.limit": 9}, "dialogues": 9}, r"\d+ against \d+\. .*data.limit \(null and 9\)"),
        (
            {"edit": lambda row: replace(row, reference="other")},
            "example 0:1 has the references .* and 'other'",
        ),
        ({"edit": lambda row: replace(row, context=["other"])}, "example 0:1 has different contexts"),
    ],
)
def test_different_test_examples_are_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        compared(made_up_run(tmp_path / "a").path, made_up_run(tmp_path / "b", **change).path)


def test_different_signatures_are_refused(tmp_path):
    first, second = made_up_run(tmp_path / "a"), made_up_run(tmp_path / "b")
    metrics = read_json(second.metrics)
    write_json(second.metrics, metrics | {"signature": metrics["signature"].replace("smooth:1", "smooth:3")})
    with pytest.raises(UserError, match="smooth:1 against smooth:3"):
        compared(first.path, second.path)


def test_a_run_scored_by_another_sacrebleu_is_scored_again(tmp_path):
    first, second = made_up_run(tmp_path / "a"), made_up_run(tmp_path / "b", {"optim.lr": 1})
    expected, metrics = compared(first.path, second.path), read_json(second.metrics)
    metrics["signature"] = metrics["signature"].replace("sacrebleu:", "sacrebleu:0.")
    metrics["systems"]["model"]["en-en"]["all"]["sacrebleu"] += 5
    write_json(second.metrics, metrics)
    assert compared(first.path, second.path) == expected


def test_a_truncated_predictions_file_is_refused(tmp_path):
    run = made_up_run(tmp_path)
    run.predictions("knn").write_text("\n".join(run.predictions("knn").read_text().splitlines()[:-1]))
    with pytest.raises(UserError, match=r"knn\.jsonl hold different en-en test examples"):
        compared(run.path)


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({}, True),
        ({"data.dedupe": True}, False),
        ({"data.limit": 996}, False),
        ({"data.test_examples": 900}, False),
    ],
)
def test_published_figures_are_marked_and_stand_under_all_alone(tmp_path, settings, shown):
    run = made_up_run(tmp_path, {"data.name": "xdailydialog", **settings}, dialogues=2)
    record = read_json(run.record)
    record["data"]["dialogues"]["test"] = 996
    write_json(run.record, record)
    published = {key: line for key, line in compared(run.path).items() if line["kind"] == "published"}
    assert {subset for _, subset, _, _ in published} == ({"all"} if shown else set())
    if shown:
        assert published["en-en", "all", "kNN-Chat (published)", "bleu4"]["score"] == "14.4"


def test_the_terminal_table_fits_80_columns_whole(tmp_path):
    runs = [
        made_up_run(tmp_path / f"{lr}", {"optim.lr": lr, "model.name": "transformer"}) for lr in (1e-3, 1e-4)
    ]
    text = command_output(compare, *(run.path for run in runs))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "…" not in text
    assert f"{stored(runs[1], 'knn', 'clean', 'f1_word'):.2f}" in text


def test_a_terminal_table_that_continues_below_has_its_title_once(capsys):
    columns = [f"column{number}" for number in range(9)]
    Console(width=50).print(TerminalTable(Grid("A title", ["System", *columns], [Line(["a", *"123456789"])])))
    text = capsys.readouterr().out
    assert text.count("A title") == 1 < text.count("System") and all(name in text for name in columns)


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [
        ("terminal", r"=1+1 <script> 50% & $x_1$ [/b] | \x1b"),
        ("markdown", r"=1+1 &lt;script&gt; 50% &amp; \$x\_1\$ \[/b\] \| \\x1b"),
        (
            "latex",
            r"=1+1 \textless{}script\textgreater{} 50\% \& \$x\_1\$ {[}/b{]} \textbar{} \textbackslash{}x1b",
        ),
        ("csv", "\"'=1+1 <script> 50% & $x_1$ [/b] | \\x1b"),
    ],
)
def test_replies_and_labels_stay_text(tmp_path, output_format, expected):
    text = "=1+1 <script> 50% & $x_1$ [/b] | \x1b"
    run = made_up_run(tmp_path / "a", dialogues=2, edit=lambda row: replace(row, prediction=text))
    assert command_output(compare, run.path, "--replies", 1, "--format", output_format).count(expected) == 6
    run = made_up_run(tmp_path / "b", {"model.name": text}, dialogues=2)
    scores = command_output(compare, run.path, "--format", output_format)
    assert expected[:20] in scores


def test_a_sweep_is_plotted_in_order_of_its_values(tmp_path):
    runs = [
        made_up_run(tmp_path / f"{ratio}", {"model.length_ratio": ratio}, dialogues=3).path
        for ratio in (10, None, 2, 0.5)
    ]
    page = tmp_path / "sweep.html"
    text = command_output(compare, *runs, "--by", "model.length_ratio", "--subset", "clean", "--html", page)
    bars = [
        line.replace("tiny", "").replace("+ knn", "").split() for line in text.splitlines() if "█" in line
    ]
    assert [bar[0] for bar in bars] == ["0.5", "2", "10", "null"] * 2
    assert 'alt="Scores by model.length_ratio"' in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--by", "optim.l"], "Did you mean optim.lr"),
        (["--by", "optim.lr"], "do not differ"),
        (["--by", "seed"], "share a row"),
        (["--format", "latx"], "Did you mean latex"),
        (["nowhere"], "nowhere is not a run folder"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        command_output(compare, made_up_run(tmp_path, dialogues=2).path, *options)


def test_runs_with_different_further_references_are_refused(tmp_path):
    runs = [
        made_up_run(tmp_path / name, edit=lambda row, name=name: replace(row, other_references=[name]))
        for name in "ab"
    ]
    with pytest.raises(UserError, match="different further references for example 0:1"):
        compared(*(run.path for run in runs))


def test_novel_means_novel_in_every_run(tmp_path):
    usual = made_up_run(tmp_path / "usual")
    other = made_up_run(
        tmp_path / "other",
        {"optim.lr": 1},
        edit=lambda row: replace(row, novel=row.dialogue in ("1", "2", "4")),
    )
    rows = [row for row in read_predictions(usual.predictions("model")) if row.dialogue in ("2", "4")]
    assert compared(usual.path, other.path)["en-en", "novel", "copy", "bleu1"]["examples"] == str(len(rows))


def test_baselines_with_and_without_labels_have_rows_of_their_own(tmp_path):
    runs = [made_up_run(tmp_path / f"{told}", {"data.labels": told}) for told in (False, True)]
    write_json(runs[1].metrics, read_json(runs[1].metrics) | {"labelled_baselines": True})
    rewrite(runs[1], "random", lambda row: row.reference)
    systems = systems_of(compared(*(run.path for run in runs)))
    assert {"parrot", "random data.labels=false", "random data.labels=true"} < set(systems)


def test_a_standalone_system_keeps_its_own_name_and_does_not_stand_for_its_run(tmp_path):
    run = made_up_run(tmp_path)
    add_systems(run, ["model+mbr", "echo"])
    table = compared(run.path, "--name", f"{run.path}=Mine")
    assert systems_of(table)[:4] == ["Mine", "Mine + knn", "Mine + mbr", "echo"]
    assert table["en-en", "all", "echo", "bleu2"]["against"] == "Mine"


@pytest.mark.parametrize("old_names", [["tiny"], ["0.1", "0.2"]])
def test_a_new_name_reaches_the_series_of_a_sweep(tmp_path, monkeypatch, old_names):
    monkeypatch.chdir(tmp_path)
    runs = [
        made_up_run(tmp_path / f"{lr}", {"optim.lr": lr, **NO_KNN}, dialogues=3).path for lr in (0.1, 0.2)
    ]
    names = [word for old in old_names for word in ("--name", f"{old}=Mine")]
    text = command_output(compare, *runs, "--by", "optim.lr", "--subset", "clean", *names)
    assert [line.split()[0] for line in text.splitlines() if "█" in line] == ["Mine", "0.2"]
    assert "tiny" not in text


def test_a_gaps_printed_interval_stays_within_the_metrics_range(tmp_path):
    """Two seeds that disagree this much have a margin of several hundred points."""
    runs = [made_up_run(tmp_path / f"{seed}", {"seed": seed, **NO_KNN}) for seed in (0, 1)]
    rewrite(runs[0], "model", lambda row: row.reference)
    rewrite(runs[1], "model", lambda _: "wrong")
    page = tmp_path / "report.html"
    options = ["--metrics", "f1_word", "--subset", "all", "--format", "markdown", "--html", page]
    text = command_output(compare, *(run.path for run in runs), *options)
    assert "| *gap CI* | *-100.0 to +100.0* |" in text and "±" not in text
    assert "gap CI</th><td>-100.0 to +100.0</td>" in page.read_text("utf-8")
