"""Small real runs, in this process or through the command line."""

import json
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from evaluation.predictions import read_predictions
from retort.config.overrides import parse_overrides
from retort.launch.execution import execute
from retort.launch.locking import claimed
from retort.launch.planning import evaluation_job, training_job
from retort.run.folder import RunFolder
from tests.processes import Process

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "retort" / "format_1"
SMALL = [
    *("model.width=16", "model.heads=2", "model.feed_forward=32", "model.vocabulary=500"),
    *("data.tasks=en-en", "data.limit=12", "data.batch_size=8", "decode.max_tokens=8"),
    *("optim.warmup_steps=2", "trainer.max_steps=4", "trainer.val_replies=0", "trainer.accelerator=cpu"),
]
# On top of SMALL, enough training for the replies to depend on their contexts.
LEARNS = ["data.labels=false", "trainer.max_steps=60", "optim.lr=0.02"]


def run_here(job):
    """The report's charts are built but not rendered, which would take as long as the rest of the run."""
    with claimed(job) as folder, patch("matplotlib.figure.Figure.savefig"):
        execute(folder, torch.device("cpu"), job.reuse_from)
    return folder


def small_job(run_dir, *settings, config_dir=None):
    return training_job(parse_overrides([*SMALL, f"run_dir={run_dir}", *settings]), "", config_dir, None)


def train_here(run_dir, *settings, config_dir=None):
    return run_here(small_job(run_dir, *settings, config_dir=config_dir))


def eval_here(run, run_dir, *settings, config_dir=None):
    overrides = parse_overrides([f"run_dir={run_dir}", "trainer.accelerator=cpu", *settings])
    return run_here(evaluation_job(run, overrides, "", config_dir))


def command(*words):
    return [sys.executable, "-m", "retort", *map(str, words)]


def retort(*words, **arguments):
    """Run the command in processes of its own, and return its exit code and output."""
    with Process("retort", *words, **arguments) as process:
        return process.wait()


def copy_of(run, folder):
    return RunFolder(Path(shutil.copytree(run.path, folder)))


def resume_here(run):
    return run_here(training_job({"resume": "true", "run_dir": str(run.path)}, "", None, None))


def replies(folder, system="model"):
    return [row.prediction for row in read_predictions(folder.predictions(system))]


def contexts(folder):
    return [row.context for row in read_predictions(folder.predictions("model"))]


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@contextmanager
def manuals_ideas(folder, page_name="extending.md"):
    """The files of a page in docs/, whose modules are forgotten afterwards."""
    page, path = (ROOT / "docs" / page_name).read_text(), list(sys.path)
    for name, text in re.findall(r"```\w+\n# (ideas/\S+)\n(.*?)```", page, re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    try:
        yield folder / "ideas"
    finally:
        sys.path[:] = path
        for module in (folder / "ideas").glob("*.py"):
            sys.modules.pop(module.stem, None)


def curves(folder):
    return [json.loads(line) for line in folder.curves.read_text().splitlines()]


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_results(one, other):
    assert one.metrics.read_text() == other.metrics.read_text()
    for system in ("model", "knn"):
        assert one.predictions(system).read_bytes() == other.predictions(system).read_bytes()


def assert_same_entries(one, other):
    for name in ("keys", "tokens", "origins"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name))
