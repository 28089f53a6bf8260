"""These fail when a release of Lightning changes the private state that Retort relies on."""

import copy
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.optim.lr_scheduler import LambdaLR

from retort_core import lightning_internals as internals
from retort_core.plugins import PACKAGES

PER_EPOCH, STEPS, INTERVAL = 3, 8, 2
pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")


class Batches:
    """Resumes in the middle of an epoch, as Retort's training loader does."""

    def __init__(self, trainer):
        self.trainer = trainer

    def __len__(self):
        return PER_EPOCH

    def __iter__(self):
        for position in range(internals.batches_begun_in_epoch(self.trainer), PER_EPOCH):
            yield torch.full((1, 32), float(position))

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        pass


class Model(BoringModel):
    def train_dataloader(self):
        return Batches(self.trainer)

    def val_dataloader(self):
        return [torch.zeros(1, 32)]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Recorder(Callback):
    def __init__(self):
        self.steps, self.validated, self.rates, self.checkpoints = [], [], [], {}

    def on_fit_start(self, trainer, _):
        internals.add_step_scheduler(trainer, LambdaLR(trainer.optimizers[0], lambda step: step + 1))

    def on_train_batch_start(self, trainer, _, batch, position):
        self.steps.append(
            (internals.total_batch_index(trainer), trainer.current_epoch, position, int(batch[0, 0]))
        )
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, *_):
        self.checkpoints[trainer.global_step] = copy.deepcopy(internals.local_checkpoint(trainer))

    def on_validation_end(self, trainer, _):
        self.validated.append(trainer.global_step)


def fit(*callbacks, start=None):
    trainer = Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        val_check_interval=INTERVAL,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(), ckpt_path=start)
    return trainer


@pytest.fixture(scope="module")
def unbroken():
    recorder = Recorder()
    recorder.trainer = fit(recorder)
    return recorder


def test_counters_and_the_scheduler_follow_the_steps(unbroken):
    assert unbroken.steps == [(step, *divmod(step, PER_EPOCH), step % PER_EPOCH) for step in range(STEPS)]
    assert unbroken.rates == pytest.approx([1e-3 * (step + 1) for step in range(STEPS)])
    expected = [step for step in range(1, STEPS + 1) if internals.validates_after(unbroken.trainer, step)]
    assert unbroken.validated == expected == [2, 4, 6, 8]


def test_a_module_knows_its_trainer_once_it_has_one(unbroken):
    assert internals.attached_trainer(Model()) is None
    assert internals.attached_trainer(unbroken.trainer.lightning_module) is unbroken.trainer


def test_a_local_checkpoint_is_what_the_trainer_saves(unbroken, tmp_path):
    unbroken.trainer.save_checkpoint(tmp_path / "saved.ckpt", weights_only=False)
    saved, local = torch.load(tmp_path / "saved.ckpt"), internals.local_checkpoint(unbroken.trainer)
    torch.testing.assert_close(local.pop("state_dict"), saved.pop("state_dict"))
    assert local == saved


@pytest.mark.parametrize("step", [1, 2, 4, 7])
def test_the_counters_that_we_write_are_those_that_a_trainer_saves_within_an_epoch(unbroken, step):
    real, written = unbroken.checkpoints[step]["loops"]["fit_loop"], {"global_step": step, "loops": {}}
    internals.resume_after_step(written, PER_EPOCH)
    written = written["loops"]["fit_loop"]
    assert real["state_dict"] == {"combined_loader": [{}]}  # the loader's own state, and ours has none
    assert written == {key: real[key] for key in written} | {"state_dict": {}}
    # Lightning starts these from zero, and no step depends on them.
    assert set(real) - set(written) == {
        "epoch_loop.scheduler_progress",
        "epoch_loop.automatic_optimization.state_dict",
        "epoch_loop.manual_optimization.state_dict",
        "epoch_loop.manual_optimization.optim_step_progress",
        "epoch_loop.val_loop.state_dict",
        "epoch_loop.val_loop.batch_progress",
    }


@pytest.mark.parametrize("step", range(1, STEPS))
def test_a_resume_repeats_and_skips_no_step_and_no_validation(unbroken, tmp_path, step):
    checkpoint, resumed = copy.deepcopy(unbroken.checkpoints[step]), Recorder()
    internals.resume_after_step(checkpoint, PER_EPOCH)
    torch.save(checkpoint, tmp_path / "last.ckpt")
    fit(resumed, start=tmp_path / "last.ckpt")
    assert resumed.steps == unbroken.steps[step:]
    assert resumed.validated == [later for later in unbroken.validated if later > step]


def test_a_callback_can_go_ahead_of_the_others():
    class First(Callback):
        def on_train_start(self, *_):
            order.append(type(self).__name__)

    class Second(First):
        def setup(self, trainer, *_, **__):
            internals.run_first(trainer, self)

    order = []
    fit(First(), Second())
    assert order == ["Second", "First"]


def test_no_other_module_touches_the_private_state():
    private = re.compile(r"""trainer\._|\._trainer\b|_loop\.|val_check_batch|["']loops["']""")
    root = Path(internals.__file__).parents[1]
    sources = [path for package in PACKAGES for path in (root / package).rglob("*.py")]
    users = [path for path in sources if private.search(path.read_text(encoding="utf-8"))]
    assert users == [Path(internals.__file__)]
