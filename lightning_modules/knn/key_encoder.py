"""Computing a trained model's teacher-forced states, for building, indexing and tuning datastores.

A datastore holds a key for each token of the training responses. The key is the hidden state that predicts
the token. A task is a language pair such as `en-en`, and a row is an example's index in its split.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from torch import Tensor

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData, SplitLoader
from datamodules.settings import DataSettings, Task
from lightning_modules.backbones.backbone import TokenStates
from lightning_modules.inference.generator import Generator
from lightning_modules.inference.seeding import seeded
from lightning_modules.knn.generator import keyed
from lightning_modules.training import ranks
from lightning_modules.training.progress import progress_bar
from retort_core.errors import require_choice
from retort_core.onednn import fastest_linears
from retrieval.datastore import Provenance
from retrieval.settings import KnnSettings


def stored_tasks(knn: KnnSettings, data: DataSettings) -> list[Task]:
    """Return the tasks whose training examples go into the datastores."""
    wanted = [Task.parse(task) for task in knn.tasks or data.tasks]
    for task in wanted:
        require_choice("Each of knn.tasks", str(task), data.tasks)
    return [task for task in data.parsed_tasks if task in wanted]


def stored_languages(knn: KnnSettings, data: DataSettings) -> list[str]:
    """Return the response languages that have a datastore."""
    return list(dict.fromkeys(task.response for task in stored_tasks(knn, data)))


@dataclass
class KeyEncoder:
    """Runs a model over `data` to compute kNN keys. The model must be on `device`, in eval mode.

    Attributes:
        provenance: Identifies the weights, tokenizer and layer that the keys come from. Datastores record it.
        precision: Returns the autocast context in which the model runs.
    """

    generator: Generator
    data: DialogueData
    settings: KnnSettings
    provenance: Provenance
    device: torch.device
    precision: Callable[[], AbstractContextManager[Any]]
    shows_progress: bool = False

    def __post_init__(self) -> None:
        self.backbone, self.key_layer = keyed(self.generator, self.settings.key_layer)
        self.tasks = stored_tasks(self.settings, self.data.settings)
        self.languages = stored_languages(self.settings, self.data.settings)

    @classmethod
    def under_trainer(
        cls, trainer: Trainer, generator: Generator, data: DialogueData, settings: KnnSettings
    ) -> "KeyEncoder":
        """Build an encoder that uses a Trainer's device and precision.

        The model is identified by a hash of its weights, since there is no checkpoint file to hash.
        """
        digest = hashlib.sha256()
        for weight in generator.parameters():
            digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        _, key_layer = keyed(generator, settings.key_layer)
        provenance = Provenance(digest.hexdigest(), data.tokenizer.fingerprint, key_layer)
        device, precision = trainer.strategy.root_device, trainer.precision_plugin.forward_context
        return cls(generator, data, settings, provenance, device, precision)

    def batches_with_states(self, loader: SplitLoader, title: str) -> Iterator[tuple[Batch, TokenStates]]:
        """Yield this process's batches with their states. `title` labels the progress bar."""
        with progress_bar(title, len(loader), self.shows_progress and ranks.rank() == 0) as advance:
            for batch in loader:
                if not batch.filler:
                    yield batch, self._states(batch)
                advance(1)

    def keys(self, split: str, rows: np.ndarray, language: str | None = None) -> Tensor:
        """Compute the keys of all `rows` in this process. If `language` is given, skip other languages."""
        batches = self.data.batches(split, rows).share(0, 1)
        chosen = [batch for batch in batches if language in (None, batch.language)]
        return torch.cat([self._states(batch).keys for batch in chosen])

    def logits(self, states: Tensor) -> Tensor:
        """Apply the output layer to final states, which may be on the CPU."""
        with self._inference_context():
            return self.backbone.logits(states.to(self.device))

    def _states(self, batch: Batch) -> TokenStates:
        with self._inference_context(), seeded(self.device, self.data.seed, batch.number):
            return self.backbone.token_states(move_data_to_device(batch.forward, self.device), self.key_layer)

    @contextmanager
    def _inference_context(self) -> Iterator[None]:
        with torch.no_grad(), self.precision(), fastest_linears(self.backbone, self.device):
            yield
