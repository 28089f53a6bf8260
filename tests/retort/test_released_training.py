"""Training takes the steps that the first release took."""

import json
import shutil

import pytest

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import Corpus
from retort.run.folder import RunFolder
from tests.marks import for_release
from tests.retort.fitted_runs import fit_here
from tests.retort.real_runs import RELEASED, curves, resume_here

PINS = json.loads((RELEASED / "first_losses.json").read_text())
QUICK = ("tiny", "adalabel", "hdld")

pytestmark = pytest.mark.usefixtures("without_report")


def released_demo(request):
    """Read the four dialogues per split that the pinned losses come from. Today's demo has others."""
    return Corpus(AuditedCorpus.load(RunFolder(RELEASED / "tuned").corpus).splits)


@pytest.mark.parametrize("method", [*QUICK, *for_release(*(name for name in PINS if name not in QUICK))])
def test_the_first_losses_are_the_released_ones(tmp_path, method):
    settings = [*PINS[method]["settings"].split(), f"data.reader={__name__}.released_demo"]
    *steps, validation = curves(fit_here(tmp_path, *settings))
    assert [step["train/loss"] for step in steps] == pytest.approx(PINS[method]["losses"], rel=1e-4)
    assert validation["valid/perplexity"] == pytest.approx(PINS[method]["perplexity"], rel=1e-4)


def test_an_unfinished_run_of_the_release_ends_as_the_release_would_have_ended_it(tmp_path):
    run = RunFolder(shutil.copytree(RELEASED / "unfinished", tmp_path / "run"))
    resume_here(run)
    expected = map(json.loads, (RELEASED / "unfinished_curves.jsonl").read_text().splitlines())
    for ours, theirs in zip(curves(run), expected, strict=True):  # a record may gain keys
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)
    assert list(run.read_record()["stages"])[-1] == "report"
