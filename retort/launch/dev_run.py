"""`trainer.fast_dev_run`: a few batches of training, validation and test, of which nothing is kept."""

import logging

from lightning_modules.backbones.compiling import compile_layers
from lightning_modules.training import ranks
from retort.experiment import Experiment
from retort.pipeline.stages.generator_checks import check_before_fit, probe_batch
from retort.pipeline.stages.training import check_training
from retort.pipeline.trainers import make_trainer

log = logging.getLogger(__name__)


def dev_run(experiment: Experiment) -> None:
    settings = experiment.config.trainer
    check_training(experiment.values)
    data = experiment.data()
    ranks.on_first(data.prepare_data)  # so that only one process downloads
    data.setup()
    method = experiment.method(data)
    ranks.on_first(lambda: check_before_fit(method, probe_batch(data)))
    if settings.compile:
        compile_layers(method)
    phases = method.configure_phases()
    for phase in phases:
        method.begin_phase(phase.name)
        trainer = make_trainer(settings, "Training", [], fast_dev_run=settings.fast_dev_run)
        trainer.fit(method, data)
        figures = {
            name: value
            for name, value in trainer.callback_metrics.items()
            if name.endswith(("/loss", "perplexity"))
        }
        log.info(", ".join(f"{name} {float(value):.2f}" for name, value in figures.items()))
    trainer.test(method, data, verbose=False)
    log.info(
        "Training, validation and test each ran for trainer.fast_dev_run=%d. Nothing was kept.",
        settings.fast_dev_run,
    )
