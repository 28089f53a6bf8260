"""A SIGTERM must stop a process whose test loop is starting. This file is also that process."""

import signal

from lightning.pytorch import Callback, LightningModule

from conf.schema import TrainerSettings
from retort.pipeline.trainers import make_trainer
from tests.processes import Process


class Idle(LightningModule):
    def test_step(self, batch, _):
        pass


class SignalsEarly(Callback):
    def on_test_start(self, *_):
        signal.raise_signal(signal.SIGTERM)


def test_a_sigterm_that_lightning_catches_before_the_first_batch_stops_the_process():
    with Process("tests.retort.test_early_sigterm") as process:
        assert process.wait().returncode == -signal.SIGTERM


if __name__ == "__main__":
    make_trainer(TrainerSettings(accelerator="cpu"), "", [SignalsEarly()]).test(Idle(), [0])
