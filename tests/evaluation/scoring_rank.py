"""One of three processes that score a corpus together."""

import json
import warnings
from dataclasses import replace
from datetime import timedelta

import torch.distributed

from evaluation.metrics import SubsetScores
from evaluation.scores.subsets import SUBSETS
from tests.evaluation.made_up_replies import made_up_predictions

PREDICTIONS = made_up_predictions(8, seed=0)
PREDICTIONS += [replace(row, task="en-zh") for row in made_up_predictions(3, seed=1)]


def score_on_rank(rank, folder):
    torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
    torch.distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), timedelta(seconds=120), world_size=3, rank=rank
    )
    warnings.simplefilter("error", UserWarning)
    examples = dict(enumerate(PREDICTIONS))
    subsets = {name: {row for row, example in examples.items() if example.is_in(name)} for name in SUBSETS}
    metric = SubsetScores(examples, subsets, torch.device("cpu"))
    replies = [(row, example.prediction) for row, example in examples.items()]
    for reply in [replies[:5], replies[5:], []][rank]:
        metric.update([reply])
    (folder / f"rank{rank}.json").write_text(json.dumps(metric.compute()))
    torch.distributed.destroy_process_group()
