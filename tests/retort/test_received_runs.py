"""A run from someone else is data, and one from an older audit gets today's flags."""

import gzip
import json
import shutil
import sys

import pytest
import yaml

from retort.commands.compare import compare
from retort.launch.planning import evaluation_job
from retort.run.folder import RunFolder
from retort.run.migrations import upgrade
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from tests.retort.made_up_runs import command_output, compared, scores_of_replies
from tests.retort.real_runs import RELEASED, ROOT, eval_here
from tests.retort.test_stored_format_3 import with_its_unknown_token

STORED = ROOT / "tests" / "retort" / "format_3" / "further"


@pytest.fixture
def run(tmp_path):
    return RunFolder(shutil.copytree(STORED, tmp_path / "received"))


def edit_config(run, **groups):
    config = yaml.safe_load(run.config.read_text())
    config |= {name: config[name] | new if isinstance(new, dict) else new for name, new in groups.items()}
    run.config.write_text(yaml.safe_dump(config, sort_keys=False))


def test_its_code_files_and_interpolations_stay_untouched(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "quince")
    (run.path / "planted.py").write_text("def read(request): ...")
    (tmp_path / "private.txt").write_text("quince\n" * 15)
    data = {
        "reader": "planted.read",
        "references": str(tmp_path / "private.txt"),
        "name": "${oc.env:PRIVATE}",
    }
    edit_config(run, data=data, config_dir=str(run.path))
    again = eval_here(run.path, tmp_path / "again")
    files = [path for path in again.path.rglob("*") if path.is_file()]
    texts = [
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files
    ]
    assert again.report in files and not any(b"quince" in text for text in texts)

    run.update_record(stages={name: {} for name in run.read_record()["stages"] if name != "prepare"})
    with pytest.raises(UserError, match="not finished its prepare stage"):
        evaluation_job(run.path, {}, "")
    assert "planted" not in sys.modules


def test_its_own_folder_of_groups_is_not_searched(run):
    (run.path / "knn").mkdir()
    (run.path / "knn" / "theirs.yaml").write_text("name: ${oc.env:HOME}")
    edit_config(run, config_dir=str(run.path))
    with pytest.raises(UserError, match="not theirs"):
        evaluation_job(run.path, {"knn": "theirs"}, "")


@pytest.mark.parametrize("name", ["logs/curves-x.jsonl", "checkpoints/companions", "tokenizer/extra"])
def test_a_link_that_leads_out_of_it_is_refused(run, tmp_path, name):
    (run.path / name).symlink_to(tmp_path)
    for opening in (lambda: evaluation_job(run.path, {}, ""), lambda: TrainedRun(run.path)):
        with pytest.raises(UserError, match="outside the run"):
            opening()


def test_a_link_cannot_hide_in_a_linked_folder(run, tmp_path):
    (run.path / "elsewhere").mkdir()
    (run.path / "elsewhere" / "backward.ckpt").symlink_to(tmp_path / "private")
    (run.path / "checkpoints" / "companions").symlink_to("../elsewhere")
    with pytest.raises(UserError, match="outside the run"):
        TrainedRun(run.path)


def test_scoring_a_first_release_run_again_imports_none_of_its_code(tmp_path):
    run = RunFolder(shutil.copytree(RELEASED / "tuned", tmp_path / "received"))
    (run.path / "planted.py").write_text("raise SystemExit")
    config = yaml.safe_load(run.config.read_text())
    config |= {"config_dir": str(run.path), "rerank": {"_target_": "planted.Reranker", "name": "planted"}}
    run.config.write_text(yaml.safe_dump(config, sort_keys=False))
    assert open_run(run.path).scores() == open_run(RELEASED / "tuned").scores()


def test_an_older_run_without_its_corpus_still_replies_once_it_has_been_upgraded(run):
    run.corpus.unlink()
    expected = TrainedRun(run.path, "knn=none").reply([["Hello"]])
    upgrade(open_run(run.path))
    assert TrainedRun(run.path, "knn=none").reply([["Hello"]]) == expected


def test_a_systems_name_cannot_lead_out_of_it(run):
    scores = read_json(run.metrics)
    write_json(run.metrics, scores | {"systems": {"../../other": scores["systems"]["model"]}})
    with pytest.raises(UserError, match="not a valid system"):
        compared(run.path)


def test_wrong_flags_of_an_older_audit_are_worked_out_again_and_compare_says_so(
    run, tmp_path, without_report
):
    assert "recomputed" not in command_output(compare, run.path)
    header, *lines = gzip.decompress(run.corpus.read_bytes()).splitlines(keepends=True)
    flags = json.loads(header)
    flags["leaked"]["test"] = sorted({0, 1, 2} - set(flags["leaked"]["test"]))
    run.corpus.write_bytes(gzip.compress(json.dumps(flags).encode() + b"\n" + b"".join(lines)))
    for path in run.predictions("model").parent.glob("*.jsonl"):
        rows = map(json.loads, path.read_text().splitlines())
        path.write_text("".join(json.dumps(row | {"leaked": not row["leaked"]}) + "\n" for row in rows))
    assert "moved 3 of the test dialogues" in " ".join(command_output(compare, run.path).split())
    assert compared(run.path) == compared(STORED)
    upgrade(open_run(run.path))
    again = eval_here(run.path, tmp_path / "again")
    assert scores_of_replies(again.path) == compared(with_its_unknown_token(tmp_path / "expected").path)
    assert not again.tuning("en").samefile(run.tuning("en"))
