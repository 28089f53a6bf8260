"""Contexts and replies that come as text, not from a corpus."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from datamodules.batch import Padded
from datamodules.batching import sorted_batches
from datamodules.dialogue import Dialogue
from datamodules.examples import Examples
from datamodules.labels import TrainingLabels
from datamodules.settings import DataSettings, Task
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.encoding import EncodedSplit
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.inference.system import System

_ANY_LABELS = TrainingLabels()


def encode_contexts(
    contexts: Sequence[Sequence[str]],
    task: Task,
    tokenizer: DialogueTokenizer,
    settings: DataSettings,
    labels: Sequence[int | None] = (None, None, None),
    persona: str | None = None,
    trained: TrainingLabels = _ANY_LABELS,
) -> EncodedSplit:
    """An example for each context, with an empty response. `labels` are its topic, act and emotion."""
    topic, *others = labels
    dialogues = []
    for context in contexts:
        text = tuple(line.strip() for line in (*filter(None, [persona]), *context, ""))
        acts, emotions = (None if label is None else (label,) * len(text) for label in others)
        dialogue = Dialogue(dict.fromkeys(task, text), topic, acts, emotions, has_persona=bool(persona))
        dialogues.append(trained.filled(dialogue))
    numbers, turns = np.arange(len(contexts)), np.array([len(own) - 1 for own in dialogues], np.int64)
    examples = Examples(dialogues, [task], np.zeros_like(numbers), numbers, turns)
    return encode_split(examples, tokenizer, replace(settings, tasks=[str(task)]))


@torch.no_grad()
def score_targets(
    system: System, split: EncodedSplit, replies: Sequence[Sequence[int]], tokens: int | None
) -> list[float]:
    """The log-probability of each reply's ids and its end, in batches of at most `data.device_tokens`."""
    layout, scores = system.tokenizer.layout, dict[int, float]()
    targets = [np.array([*ids, layout.eos]) for ids in replies]
    lengths = np.column_stack([split.lengths()[:, 0], [len(target) for target in targets]])
    costs = system.generator.pass_costs(system.device)
    for rows in sorted_batches(np.arange(len(targets)), lengths, costs.tokens(tokens)):
        batch = split.batch(rows)
        batch.forward = replace(batch.forward, target=Padded.of([targets[row] for row in rows], layout.pad))
        scores.update(
            zip(rows.tolist(), system.score(move_data_to_device(batch, system.device)).tolist(), strict=True)
        )
    return [scores[row] for row in range(len(targets))]


class TextScorer(nn.Module):
    """A model that scores text without labels. A long reply is cut, as it is in training."""

    def __init__(self, system: System, settings: DataSettings, trained: TrainingLabels = _ANY_LABELS) -> None:
        super().__init__()
        self.system, self.settings, self.trained = system, settings, trained

    def forward(self, task: Task, contexts: Sequence[Sequence[str]], replies: Sequence[str]) -> list[float]:
        tokenizer, settings = self.system.tokenizer, self.settings
        cut = [ids[: settings.utterance_tokens - 1] for ids in tokenizer.encode(replies)]
        split = encode_contexts(contexts, task, tokenizer, settings, trained=self.trained)
        return score_targets(self.system, split, cut, settings.device_tokens)
