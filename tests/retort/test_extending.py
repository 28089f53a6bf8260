"""The examples of docs/extending.md, as they are written there."""

import re
import sys

import pytest

from evaluation.predictions import read_predictions
from retort.config.composition import compose_config
from retort.config.targets import Target, read_corpus
from retort_core.errors import UserError
from tests.retort.real_runs import ROOT, curves, train_here


@pytest.fixture
def ideas(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    for name, text in re.findall(r"```\w+\n# (ideas/\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text("\n".join(f"Hi {split}|{split} {n}" for n in range(9)))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "ideas"
    for module in ("calm", "piped"):
        sys.modules.pop(module, None)


def test_the_method_trains_on_the_corpus(ideas, tmp_path, without_report):
    settings = ["model=calm", "model.strength=0.5", "data=piped", f"data.root={tmp_path}", "knn=none"]
    run = train_here(tmp_path / "run", *settings, config_dir=ideas)
    # The first states leave a fresh LayerNorm, so their mean square is 1.
    assert curves(run)[0]["train/calm"] == pytest.approx(0.5, rel=1e-2)
    references = [row.reference for row in read_predictions(run.predictions("model"))]
    assert references == [f"test {n}" for n in range(9)]


def test_an_option_with_the_name_of_a_setting_is_refused(ideas):
    for path in (ideas / "calm.py", ideas / "model" / "calm.yaml"):
        path.write_text(path.read_text().replace("strength", "dropout"))
    with pytest.raises(UserError, match=r"model\.dropout .* CalmOptions"):
        Target.named_in(compose_config({"model": "calm"}, ideas), "model")


def test_a_reader_that_leaves_out_a_split_is_named(ideas, tmp_path):
    (ideas / "piped.py").write_text((ideas / "piped.py").read_text().replace('"valid", ', ""))
    with pytest.raises(UserError, match=r"piped\.read gave no valid split"):
        read_corpus(compose_config({"data": "piped", "data.root": str(tmp_path)}, ideas))
