"""One of three processes that score a corpus together."""

import json
from datetime import timedelta

import torch.distributed

from evaluation.metrics import ReplyScores
from evaluation.subsets import score_predictions
from tests.evaluation.made_up_replies import made_up_predictions

PREDICTIONS = made_up_predictions(8, seed=0)


def score_on_rank(rank, folder):
    torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
    torch.distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), timedelta(seconds=120), world_size=3, rank=rank
    )
    if rank == 0:
        (folder / "alone.json").write_text(json.dumps(score_predictions(PREDICTIONS)["en-en"]["all"]))
    metric = ReplyScores("en")
    for row in [PREDICTIONS[:5], PREDICTIONS[5:], []][rank]:
        metric.update([row.prediction], [row.reference])
    scores = {name: value.item() for name, value in metric.compute().items()}
    (folder / f"rank{rank}.json").write_text(json.dumps(scores))
    torch.distributed.destroy_process_group()
