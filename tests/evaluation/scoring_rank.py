"""One of three processes that score a corpus together."""

import json
import warnings
from dataclasses import replace
from datetime import timedelta

import torch.distributed

from evaluation.metrics import ReplyScores, SubsetScores
from evaluation.scores.catalogue import METRICS
from tests.evaluation.made_up_replies import made_up_predictions

PREDICTIONS = made_up_predictions(8, seed=0)
PREDICTIONS += [replace(row, task="en-zh") for row in made_up_predictions(3, seed=1)]


def score_on_rank(rank, folder):
    torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
    torch.distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), timedelta(seconds=120), world_size=3, rank=rank
    )
    warnings.simplefilter("error", UserWarning)
    by_subset, overall = SubsetScores(dict(enumerate(PREDICTIONS)), METRICS), ReplyScores("en")
    overall.update([], [])
    numbers = range(len(PREDICTIONS))
    for number in [numbers[:5], numbers[5:], []][rank]:
        row = PREDICTIONS[number]
        by_subset.update([(number, row.prediction)])
        overall.update([row.prediction], [row.references])
    scores = [by_subset.compute(), {name: value.item() for name, value in overall.compute().items()}]
    (folder / f"rank{rank}.json").write_text(json.dumps(scores))
    torch.distributed.destroy_process_group()
