import json

import pytest
import torch

from lightning_modules.seq2seq import Seq2Seq
from retort.experiment import build
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.ideas import method
from tests.retort.real_runs import SMALL, curves, replies, resume_here, train_here, weights
from tests.small_models import quiet_trainer

pytestmark = pytest.mark.usefixtures("without_report")

# Epochs of two steps, so that a stop falls before, at and after an epoch's end and a validation.
SETTINGS = [
    *(method("Phased"), "knn=none", "data.limit=3", "data.batch_size=10", "trainer.max_steps=6"),
    *("trainer.val_check_interval=3", "trainer.checkpoint_minutes=0", "trainer.log_every_n_steps=1"),
]


@pytest.fixture(scope="module", params=["optim=adamw", "optim=muon"])
def optim(request):
    return request.param


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, optim):
    return train_here(tmp_path_factory.mktemp("phases"), *SETTINGS, optim)


def test_each_phase_trains_only_its_own_modules(unbroken):
    start = build(*SMALL, *SETTINGS)[0].state_dict()
    first, second = weights(unbroken.phase_checkpoint(0)), weights(unbroken.last_checkpoint)

    def moved(before, after):
        return {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}

    assert (moved(start, first), moved(first, second)) == ({"teacher"}, {"backbone"})
    early = [json.loads(line) for line in unbroken.phase_curves(0).read_text().splitlines()]
    assert [record["step"] for record in early if "train/teacher/guess" in record] == [1, 2, 3]
    assert "valid/teacher/loss" in early[-1] and curves(unbroken)[-1]["step"] == 6
    assert curves(unbroken)[1]["epoch"] == 1


@pytest.mark.parametrize(
    "stop",
    [
        ("student", 3),
        *for_release(("teacher", 1), ("teacher", 2), *(("student", step) for step in (0, 1, 2, 4, 5))),
    ],
)
def test_a_crash_at_any_step_of_any_phase_resumes_to_the_unbroken_run(
    unbroken, optim, tmp_path, monkeypatch, stop
):
    def crash(self, *_):
        if (self.training_phase, self.global_step) == stop:
            raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Seq2Seq, "on_train_batch_start", crash)
        train_here(tmp_path, *SETTINGS, optim)
    run = resume_here(RunFolder(tmp_path))
    torch.testing.assert_close(
        weights(run.last_checkpoint), weights(unbroken.last_checkpoint), rtol=0, atol=0
    )
    assert [path.read_text() for path in run.all_curves] == [path.read_text() for path in unbroken.all_curves]
    assert replies(run) == replies(unbroken)


def test_a_users_trainer_must_name_the_phase():
    with pytest.raises(UserError, match=r"teacher, student.*begin_phase"):
        quiet_trainer(max_steps=1).fit(*build(*SMALL, *SETTINGS))
