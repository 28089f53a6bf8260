"""Ends a test's fit as soon as it has shown what it is there to show."""

from lightning.pytorch import Callback


class StopWhen(Callback):
    def __init__(self, is_done, every=10):
        self.is_done, self.every = is_done, every

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % self.every == 0:
            modes = {part: part.training for part in module.modules()}
            trainer.should_stop = bool(self.is_done())
            for part, training in modes.items():  # replying switches dropout off
                part.training = training
