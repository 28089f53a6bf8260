"""A study's rating sheets when its rows change, and names that are too long for a file."""

import shutil

import pytest
import yaml

from retort.launch.locking import make_folder
from retort.launch.planning import training_job
from tests.retort.real_runs import ROOT
from tests.retort.small_studies import results, study_here

STORED = ROOT / "tests" / "retort" / "format_4"
RATINGS = {"kind": "ratings", "samples": 2, "raters": 1, "subset": "all"}
LONG = "对话" * 45


@pytest.fixture
def report(tmp_path):
    """Run a study whose rows, given as their replies' last words, import six replies each."""

    def run(rows, exhibits, *words, **content):
        for word in rows.values():
            (tmp_path / f"{word}.txt").write_text("".join(f"Reply {turn} of {word}.\n" for turn in range(6)))
        content |= {
            "settings": {"data": "custom", "data.root": str(STORED / "small_chats")},
            "rows": {name: {"replies": str(tmp_path / f"{word}.txt")} for name, word in rows.items()},
            "exhibits": exhibits,
        }
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(content))
        study_here(tmp_path / "study.yaml", tmp_path / "out", *words)
        return (tmp_path / "out/report.html").read_text()

    return run


def test_sheets_are_out_of_date_after_a_row_is_redone_and_are_never_overwritten(report, tmp_path):
    folder = shutil.copytree(STORED / "rating_sheets", tmp_path / "out/ratings/People")
    sheet = folder / "sheets/rater-1.csv"
    sheet.write_bytes(filled := sheet.read_bytes().replace(b',""', b',"2"'))
    assert "When they are filled in" in report({"A": "a", "B": "b"}, {"People": RATINGS})
    assert "When they are filled in" in report({"A": "a", "Renamed": "b"}, {"People": RATINGS})

    outdated = "ratings/People are out of date: they no longer match "
    page = report({"A": "a", "B": "b"}, {"People": RATINGS | {"criteria": "hdld"}})
    assert f"{outdated}the criteria hdld." in page
    assert f"{outdated}the examples and replies of B." in report({"A": "a", "B": "c"}, {"People": RATINGS})
    assert "are out of date" in (tmp_path / "out/tables.md").read_text()
    assert sheet.read_bytes() == filled and b',"2"' in filled

    folder.rename(folder.with_name("People, first round"))
    assert "out of date" not in report({"A": "a", "B": "c"}, {"People": RATINGS})
    assert "of c." in sheet.read_text("utf-8")
    shutil.rmtree(tmp_path / "out/runs/B")
    assert "whether they are up to date is unknown" in report({"A": "a", "B": "c"}, {"People": RATINGS})


@pytest.mark.release
def test_long_names_of_rows_variants_and_exhibits_get_files(report, tmp_path):
    rows, each = {f"{LONG}甲": "a", f"{LONG}乙": "b"}, {"data.name": [LONG]}
    exhibits = {LONG: RATINGS, f"{LONG}图": {"kind": "curve", "subset": "all", "metrics": "bleu1"}}
    report(rows, exhibits, each=each)
    report(rows | {f"{LONG}乙": "c"}, exhibits, each=each)
    out = tmp_path / "out"
    assert rows.keys() < {cell[2] for cell in results(out)}
    patterns = [
        "runs/对话*/*/run.json",
        "replaced/对话*/*/run.json",
        "figures/对话*.svg",
        "ratings/对话*/key.json",
    ]
    assert [len(list(out.glob(pattern))) for pattern in patterns] == [2, 1, 1, 1]


def test_long_names_of_runs_and_sweep_labels_get_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    named, swept = (training_job(typed, LONG, None, None) for typed in ({"name": LONG}, {"run_dir": "sweep"}))
    folders = {make_folder(job.values) for job in (named, named, swept)}
    assert len(folders) == 3 and all(folder.is_dir() and "对话" in folder.name for folder in folders)
