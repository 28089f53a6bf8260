"""Small real runs that stop after fit, for tests that read only the corpus, the curves or the weights."""

import torch

from retort.config.targets import make_metrics
from retort.launch.locking import claimed
from retort.pipeline.devices import place_on
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.systems.plan import planned_systems
from retort.run.folder import REFERENCE_STAGE
from retort.run.opening import open_run
from tests.retort.real_runs import small_job


def fit_here(run_dir, *settings, config_dir=None):
    with claimed(small_job(run_dir, *settings, config_dir=config_dir)) as folder:
        run = open_run(folder.path)
        place_on(run, torch.device("cpu"))
        stages = plan(run, planned_systems(run), make_metrics(run.values))
        Runner(
            run, [stage for stage in stages if stage.name in ("prepare", REFERENCE_STAGE, "fit")]
        ).execute()
    return folder
