"""The stage that projects token embeddings to two dimensions, to reproduce Figure 4 of the HDLD paper."""

from typing import Any

import numpy as np
import torch

from datamodules.datamodule import DialogueData
from retort.pipeline.loaded_model import loaded_model
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError
from retort_core.files import write_json

_MAX_TOKENS = 2000


class Embeddings(Stage):
    splits = ("train",)
    writes = ("logs/embeddings.json",)

    def run(self, run: Run) -> None:
        if (table := loaded_model(run).generator.token_embeddings()) is None:
            raise UserError("This run's generator has no token embeddings to plot. Set stages=none.")
        write_json(run.folder.embeddings, projected_embeddings(table, loaded_model(run).data))


@torch.no_grad()
def projected_embeddings(table: torch.Tensor, data: DialogueData) -> dict[str, Any]:
    """Project token embeddings onto two principal components, sampling tokens evenly by frequency rank."""
    texts = data.encoded("train").text.values()
    counts = np.sum([np.bincount(text.tokens, minlength=len(table)) for text in texts], axis=0)
    counts[data.tokenizer.layout.eos] = 0
    ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    tokens = ranked[np.linspace(0, len(ranked) - 1, min(len(ranked), _MAX_TOKENS)).astype(int)]
    vectors = table[torch.from_numpy(tokens)].cpu()
    centred = vectors - vectors.mean(dim=0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :2]
    return {
        "tokens": [data.tokenizer.piece(token) for token in tokens.tolist()],
        "counts": counts[tokens].tolist(),
        "points": (centred @ axes).double().round(decimals=4).tolist(),
    }
