"""kNN-Chat (Liu et al., 2023): a backbone whose next-token distribution is mixed with a datastore's."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from datamodules.batch import Batch
from datamodules.settings import DataSettings, Task
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.settings import DecodeSettings
from retort_core.errors import UserError, require_choice
from retrieval.retriever import Retriever
from retrieval.settings import KnnSettings

_TOKENS_PER_SEARCH = 1024


def keyed(generator: Generator, key_layer: str) -> tuple[Backbone, str]:
    """The generator, provided that it has such kNN keys, and the layer that `auto` stands for."""
    if not isinstance(generator, Backbone):
        raise UserError(
            f"kNN-Chat needs a state for each token, and {type(generator).__name__} is not a Backbone. "
            "Set knn=none."
        )
    key_layer = generator.best_key_layer if key_layer == "auto" else key_layer
    require_choice(f"For {type(generator).__name__}, knn.key_layer", key_layer, generator.key_layers)
    return generator, key_layer


def stored_tasks(knn: KnnSettings, data: DataSettings) -> list[Task]:
    """Those whose training examples go into the stores."""
    wanted = [Task.parse(task) for task in knn.tasks or data.tasks]
    for task in wanted:
        require_choice("Each of knn.tasks", str(task), data.tasks)
    return [task for task in data.parsed_tasks if task in wanted]


class KnnChat(Generator):
    """Each batch uses the datastore of its responses' language. Where that has none, the model is alone."""

    def __init__(
        self,
        generator: Generator,
        open_retriever: Callable[[str, torch.device], Retriever | None],
        key_layer: str,
    ) -> None:
        super().__init__()
        self.backbone, self.key_layer = keyed(generator, key_layer)
        self._open_retriever = open_retriever
        self._open: dict[str, Retriever | None] = {}

    def retriever(self, batch: Batch) -> Retriever | None:
        if batch.language is None:
            raise ValueError("kNN-Chat needs batches whose responses share a language.")
        if batch.language not in self._open:
            # Batches come task by task, so memory need hold only one language's index.
            self._open.clear()
            self._open[batch.language] = self._open_retriever(batch.language, batch.forward.source.ids.device)
        return self._open[batch.language]

    def candidates(self, batch: Batch, decode: DecodeSettings, n: int) -> list[list[Hypothesis]]:
        return self.backbone.search(batch.forward, decode, n, self.retriever(batch), self.key_layer)

    def score(self, batch: Batch) -> Tensor:
        states = self.backbone.token_states(batch.forward, self.key_layer)
        retriever, losses = self.retriever(batch), []
        for keys, final, tokens in zip(*(part.split(_TOKENS_PER_SEARCH) for part in states), strict=True):
            logits = self.backbone.logits(final)
            losses.append(
                cross_entropy(retriever(logits, keys) if retriever else logits, tokens, reduction="none")
            )
        return -batch.forward.target.row_sums(torch.cat(losses))
