"""Paths in settings, and the files that Retort writes for others to read."""

import json
import os
import stat

import pytest
import yaml
from lightning.pytorch import Callback

from retort.commands.exporting import export_run
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.targets import make_callbacks
from retort.config.values import flatten
from retort.trained import TrainedRun
from tests.retort.real_runs import contexts, eval_here, replies, resume_here, train_here

ODD = "a${seed}\\${b"


def composed(*words, **arguments):
    return compose_config(parse_overrides(list(words)), **arguments)


@pytest.mark.parametrize("name", ["plain", ODD])
def test_each_path_is_saved_absolute_and_as_it_was_typed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    (code := tmp_path / name.partition("\\")[0] / "metrics").mkdir(parents=True)
    (code / "own.yaml").write_text("own: {_target_: own_metric.metric}")
    (code.parent / "own_metric.py").write_text(
        "import dataclasses, pathlib\n"
        "Options = dataclasses.make_dataclass('Options', [('words', pathlib.Path), ('note', str)])\n"
        "def metric(options: Options): ...\n"
    )
    keys = ["data.root", "data.references", "model.pretrained", "rerank.backward", "metrics.own.words"]
    keys += ["metrics.coherence.judge", "metrics.bleurt.model", "metrics.bertscore.model"]
    groups = ["data=custom", "rerank=mmi", "metrics=coherence,bleurt,bertscore,own"]
    others = ["metrics.own.note=seed ${seed}", f"run_dir={name}"]
    values = composed(*groups, *others, *(f"{key}={name}" for key in keys), config_dir=code.parent)
    for key in keys:
        assert flatten(values)[key] == str(tmp_path / name), key
    assert (values["run_dir"], values["metrics"]["own"]["note"]) == (name, "seed 0")
    monkeypatch.chdir("/")
    assert composed(saved=yaml.safe_load(yaml.safe_dump(values))) == values


def test_a_saved_config_is_not_interpolated_and_keeps_its_relative_paths():
    saved = composed("rerank=mmi", "name=${data.name}-${seed}")
    assert saved["name"] == "demo-0"
    saved["name"], saved["rerank"]["backward"] = "${oc.env:HOME}", "runs/backward"
    saved["callbacks"] = {"own": {"_target_": "lightning.pytorch.callbacks.EarlyStopping", "monitor": ODD}}
    assert composed("rerank.backward=runs/backward", saved=saved) == saved
    assert make_callbacks(saved, Callback)[0].monitor == ODD


@pytest.mark.release
def test_an_mmi_run_with_odd_paths_works_from_another_folder_and_obeys_the_umask(
    tmp_path, monkeypatch, without_report
):
    (home := tmp_path / "${home}").mkdir()
    monkeypatch.chdir(home)
    (home / "${a}.jsonl").write_text("".join(json.dumps([f"Tea {n}?", f"No {n}."]) + "\n" for n in range(20)))
    data = ["data=custom", "data.root=${a}.jsonl"]
    usual = os.umask(0o002)
    try:
        train_here("back${b}", *data, "data.turns=reversed", "knn=none")
        mmi = ["rerank=mmi", "rerank.backward=back${b}", "rerank.candidates=2"]
        train_here("run", *data, *mmi, "knn.index=Flat")
        export_run(home / "run", home / "plain")
    finally:
        os.umask(usual)
    written = [path for name in ("run", "plain") for path in (home / name).rglob("*") if path.is_file()]
    assert {path.name for path in written if stat.S_IMODE(path.stat().st_mode) != 0o664} == set()
    monkeypatch.chdir(tmp_path)
    again = resume_here(eval_here(home / "run", tmp_path / "again", "knn=none"))
    assert TrainedRun(again.path).reply(contexts(again)) == replies(again, "model+mmi")
