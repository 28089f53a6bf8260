"""Reader for `data.preferences`: a file of preference pairs that a model trains on in place of a corpus.

The corpus keeps its three splits, so the run is validated and tested on the same examples as a run without
the pairs. Baselines, datastores and exemplars still come from the corpus's training split.
"""

from dataclasses import replace
from pathlib import Path

from datamodules.corpora.custom import CustomOptions, read_without_test_split
from datamodules.corpora.sources import matching_paths
from datamodules.dialogue import PAIR_SPLITS, Corpus, Dialogue, ReadRequest
from datamodules.settings import DataSettings, Task
from retort_core.errors import UserError


def with_preferences(corpus: Corpus, settings: DataSettings) -> Corpus:
    """Return the corpus with the splits `train_pairs` and `valid_pairs`, if `data.preferences` is set."""
    if settings.preferences is None:
        return corpus
    path, (task,) = Path(settings.preferences), settings.parsed_tasks
    if not matching_paths(path):
        raise UserError(f"data.preferences={path} does not exist.")
    try:
        # Markers such as _comma_ are kept, because the prompts may come from a corpus that has them.
        options = CustomOptions(language=task.context, markers="keep")
        pairs = read_without_test_split(ReadRequest(path, (task.context,), settings.split_seed), options)
    except UserError as error:
        raise UserError(
            f"Cannot read data.preferences. {error}\nThe reader's settings apply only to data.root. Each "
            "record of data.preferences needs the fields prompt, chosen and rejected."
        ) from error
    if not any(dialogue.rejected for dialogue in pairs.splits["train"]):
        raise UserError(
            f"data.preferences={path} has no rejected replies. Each record needs the fields prompt, chosen "
            "and rejected."
        )
    splits = {
        name: [_for_task(pair, task) for pair in pairs.splits[split]] for split, name in PAIR_SPLITS.items()
    }
    note = "The model trains on the pairs of data.preferences, in place of the training split."
    return replace(corpus, splits=corpus.splits | splits, notes=[*corpus.notes, note, *pairs.notes])


def _for_task(pair: Dialogue, task: Task) -> Dialogue:
    """Adapt a pair to the run's task, and keep it independent of the corpus's `data.turns` and group ids."""
    # A cross-lingual example takes its context from one language and its response from the other. The pair
    # already has each part in the right language, so its texts are filed under both.
    utterances = dict.fromkeys(task, pair.utterances[task.context])
    return replace(pair, utterances=utterances, turns="all", group=pair.group and f"pairs {pair.group}")
