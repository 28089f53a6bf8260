"""The shipped studies: each is planned at its own size, and the papers' run whole at the demo's size."""

import csv

import pytest
import yaml

from retort.studies.runner import StudyRunner
from retort.studies.schema import shipped_studies
from tests.retort.real_runs import ROOT, SMALL
from tests.retort.small_studies import study_here

DEMO = ROOT / "datamodules" / "corpora" / "demo_data"
TINY = [word for word in SMALL if not word.startswith("data.tasks")]
TINY += [
    "seeds=0",
    "trainer.max_steps=1",
    "trainer.monitor=perplexity",
    "model.pretrained=null",
    "model.layers=1",
]
TINY += ["data.limit=11", "decode.max_tokens=3", "decode.beams=1", "trainer.val_examples=4"]


@pytest.mark.parametrize(
    ("name", "runs", "fits"),
    [
        pytest.param("xdailydialog", 27, 18, marks=pytest.mark.release),
        pytest.param("xdailydialog_small", 6, 3, marks=pytest.mark.release),
        pytest.param("hdld_dailydialog", 80, 64, marks=pytest.mark.release),
        ("hdld_dailydialog_small", 3, 3),
        pytest.param("hdld_replication", 12, 12, marks=pytest.mark.release),
        pytest.param("hdld_opensubtitles", 55, 44, marks=pytest.mark.release),
        pytest.param("retrieval_dailydialog_small", 5, 1, marks=pytest.mark.release),
        pytest.param("conversations_dailydialog_small", 4, 1, marks=pytest.mark.release),
        pytest.param("preferences_dailydialog_small", 10, 7, marks=pytest.mark.release),
    ],
)
def test_a_shipped_study_is_planned_without_a_download(tmp_path, monkeypatch, name, runs, fits):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))
    plan, _ = study_here(name, tmp_path / "out", "--plan", "seeds=0")
    assert (plan["runs"], plan["fits"], plan["seconds"]) == (runs, fits, None)
    assert not list(tmp_path.iterdir()) and len(shipped_studies()) == 9


@pytest.mark.parametrize(
    "name",
    [
        "conversations_dailydialog_small",
        pytest.param("preferences_dailydialog_small", marks=pytest.mark.release),
    ],
)
def test_a_studys_scores_stay_current_on_a_machine_without_its_judge(tmp_path, monkeypatch, name):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def last_run(**overrides):
        return StudyRunner(name, {"seeds": "0"} | overrides, tmp_path / "out", None).runs[-1]

    judge = ROOT / "tests" / "retort" / "format_4" / "judge"
    as_run = last_run(**{"metrics.coherence.judge": str(judge)}).planned.fingerprint
    assert as_run.has_hashed("metrics.coherence.judge")
    assert last_run().planned.fingerprint.differences(as_run) == []
    assert last_run(metrics="none").values["metrics"] == {}


def english_corpus(folder, names):
    """The demo's English text, as DailyDialog or OpenSubtitles."""
    for split, name in zip(("train", "dev", "test"), names, strict=True):
        lines = (DEMO / f"en_{split}_human.txt").read_text().splitlines()
        (folder / name).write_text("\n".join(line.split("\t")[0] for line in lines))
    return folder


DAILYDIALOG = [f"dialogues_{split}.txt" for split in ("train", "validation", "test")]


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "files", "settings", "tables", "sheets", "figures"),
    [
        ("xdailydialog", None, ["knn.index=auto"], [1, 2, 4, 6], {3: 4, 5: 4, 7: 4}, 0),
        ("hdld_dailydialog", DAILYDIALOG, ["metrics=none"], [1, 2, 3, 5], {4: 5}, 1),
        (
            "hdld_opensubtitles",
            ["train.txt", "valid.txt", "test.txt"],
            ["metrics=none"],
            [1, 2, 3],
            {4: 5},
            0,
        ),
    ],
)
def test_a_papers_study_makes_every_table_and_figure(
    tmp_path, name, files, settings, tables, sheets, figures
):
    # Only ProphetChat has these settings, and its gate's 200 steps would outlast all the other rows.
    short = "model: prophetchat, model.gate_steps: 2, model.imagined_tokens: 4"
    file = tmp_path / "study.yaml"
    text = shipped_studies()[name].read_text().replace("model: prophetchat", short)
    file.write_text(text.replace("[6e-5, 8e-5, 1e-4, 1.2e-4]", "[6e-5, 8e-5]"))
    check_every_exhibit(file, files, settings, tables, sheets, figures)


@pytest.mark.release
def test_the_conversation_study_shares_the_retrieval_studys_model_and_tests_every_claim(
    tmp_path, causal_folders
):
    settings = [f"data.root={english_corpus(tmp_path, DAILYDIALOG)}", *TINY, "data.test_examples=8"]
    settings.append("data.limit=48")  # a verdict needs at least 10 novel dialogues
    settings.append(f"model.pretrained={causal_folders['gpt2']}")
    study_here("retrieval_dailydialog_small", tmp_path / "out", "--row", "No retrieval", *settings)
    judge = ROOT / "tests" / "retort" / "format_5" / "judge"
    settings += [f"metrics.coherence.judge={judge}", "conversations.count=10", "conversations.turns=3"]
    plan, _ = study_here("conversations_dailydialog_small", tmp_path / "out", "--plan", *settings)
    assert (plan["runs"], plan["fits"]) == (4, 0)
    summary, _ = study_here("conversations_dailydialog_small", tmp_path / "out", *settings)
    assert len(summary["claims"]) == 7 and None not in [claim["gap"] for claim in summary["claims"]]


def test_three_rows_of_a_papers_study_make_every_kind_of_exhibit(tmp_path):
    paper = yaml.load(shipped_studies()["hdld_dailydialog"].read_text(), yaml.BaseLoader)
    rows = {name: paper["rows"][name] for name in ("Transformer", "+Inter", "HDLD")}
    exhibits = {name: exhibit | {"rows": list(rows)} for name, exhibit in paper["exhibits"].items()}
    exhibits["Figure 5"] |= {"labels": ["a", "b", "c"], "levels": "Transformer"}
    claim = paper["claims"][0] | {"than": "Transformer"}
    content = paper | {"rows": rows, "claims": claim, "exhibits": exhibits}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    without_search = ["metrics=none", "optim.lr=8e-5"]
    check_every_exhibit(tmp_path / "study.yaml", DAILYDIALOG, without_search, [1, 2, 3, 5], {4: 5}, 1)


def check_every_exhibit(file, files, settings, tables, sheets, figures):
    root, out = english_corpus(file.parent, files) if files else DEMO, file.parent / "out"
    summary, _ = study_here(file, out, f"data.root={root}", *TINY, *settings)
    assert summary["runs"] == 0 and all(
        (one["gap"] is None) == (one["metric"] == "bleurt")
        for one in summary["claims"]
        if one["subset"] == "all"
    )
    markdown, page = (out / "tables.md").read_text(), (out / "report.html").read_text()
    assert [number for number in range(9) if f"### Table {number}:" in markdown] == tables
    assert {
        int(path.name[-1]): len(list(path.glob("sheets/*.csv"))) for path in out.glob("ratings/*")
    } == sheets
    assert len(list(out.glob("figures/*.svg"))) == figures and page.count('class="embeddings"') == 3 * figures
    assert "Minutes per epoch" in markdown and "Tokens per utterance" in markdown
    if figures:
        with next(out.glob("ratings/*/sheets/*.csv")).open(encoding="utf-8-sig", newline="") as stream:
            assert len({line["context"] for line in csv.DictReader(stream)}) > 10
        first = markdown.partition("### Table 5:")[2]
        reference, following = (
            first.partition(f"| {one} | ")[2].partition(" |")[0] for one in ("reference", "following")
        )
        assert f"{reference} __eou__ {following}" in (root / files[2]).read_text()
