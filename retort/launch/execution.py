"""What each process of a job does, from checking the settings to printing the summary."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from rich.console import Console

from lightning_modules.training import ranks
from lightning_modules.training.memory import least_memory
from retort.config.targets import make_metrics
from retort.messages import as_notice, shows_scores
from retort.pipeline.devices import place_on
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.stages.prepare import Prepare
from retort.pipeline.stages.training import Training, check_training
from retort.pipeline.systems.plan import planned_systems
from retort.reports.summary import print_summary
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.tracking.trackers import run_trackers

log = logging.getLogger(__name__)


def execute(folder: RunFolder, device: torch.device, reuse_from: Sequence[Path] = ()) -> None:
    """Run the unfinished stages in this folder, reusing matching results from the runs in `reuse_from`."""
    run = ranks.on_first(lambda: open_run(folder.path))
    place_on(run, device)
    run.precision = ranks.on_first(lambda: run.precision)
    # This is a collective call, so make it on every rank now. Stages on rank 0 alone use its cached result.
    least_memory(device)
    if run.config.trainer.fast_dev_run:
        check_training(run.values)
        Runner(run, [Prepare()]).execute()
        Training(run).dev_run()
        return
    trackers: list[object] = []  # Lightning loggers, added below so that none starts before the checks pass
    runner = Runner(run, plan(run, planned_systems(run), make_metrics(run.values), trackers))
    runner.check()
    with run_trackers(run) as loggers:
        trackers += loggers
        for earlier in reuse_from:
            ranks.on_first(partial(runner.take_over, open_run(earlier)))
        runner.execute()
    if ranks.rank() == 0:
        if shows_scores(run.evaluated_split):
            print_summary(folder, Console())
        else:
            for note in run.notes:
                log.info("Note: %s", note, extra=as_notice())
        log.info("Report: %s", folder.report)
        if run.config.data.name == "demo":
            log.info(
                "This run used the demo corpus. For real data: python train.py data=xdailydialog model=mbart",
                extra=as_notice(),
            )
