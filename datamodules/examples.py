"""Examples cut from dialogues: a context, a response and its labels. This module needs no tokenizer.

The context is also called the past. It starts with the dialogue's grounding, if there is any. Grounding is
text that the model reads before the utterances, such as a persona or a document. A task is the pair of
languages of the context and the response, such as `zh-en`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import LABELS, PAIR_SPLITS, Dialogue
from datamodules.settings import DataSettings, Task
from retort_core.errors import UserError

HDLD_PAST_WORDS = 100  # with data.turns=hdld, a context must have fewer words than this
# Without label dropout, a model counts as trained on the "unknown" label only if at least this share of the
# examples has it. A few dialogues with faulty labels are too few to learn from.
_LEAST_UNKNOWN_SHARE = 0.05
_LABEL_FIELDS = {"topic": "topic", "act": "acts", "emotion": "emotions"}
# A validation subset needs this many examples per task to be used for choosing checkpoints or settings.
MIN_SELECTION_EXAMPLES = 10


def response_turns(dialogue: Dialogue, task: Task, turns: str) -> list[int]:
    """Return the indices in `dialogue.texts` of the utterances that `data.turns` selects as responses."""
    kept: Sequence[int]
    turns, grounded = dialogue.turns or turns, dialogue.grounded
    count = grounded + len(dialogue)
    if dialogue.added:  # by `retort add`, after training
        kept = range(1, count) if dialogue.utterances.keys() >= set(task) else ()
    elif turns == "released":
        # These are the examples of XDailyDialog's released script.
        kept = range(1, count - (task.context == task.response), 2)
    elif turns == "hdld":
        # Count words in English if possible, so that all tasks get the same examples. Splitting at spaces
        # would not count Chinese words.
        texts = dialogue.texts("en" if "en" in dialogue.utterances else task.context)
        words = list(accumulate(len(text.split()) for text in texts))
        kept = [turn for turn in range(2, count - 1) if words[turn - 1] < HDLD_PAST_WORDS]
    else:
        kept = range(1, count)
    if dialogue.response_turns is None:
        return list(kept)
    allowed = set(dialogue.response_turns)
    return [turn for turn in kept if turn - grounded in allowed]


def backwards(dialogue: Dialogue) -> Dialogue:
    """Reverse a dialogue for `data.turns=reversed`. It loses its grounding, and any turn may be a target."""
    return replace(
        dialogue,
        utterances={language: text[::-1] for language, text in dialogue.utterances.items()},
        acts=dialogue.acts and dialogue.acts[::-1],
        emotions=dialogue.emotions and dialogue.emotions[::-1],
        response_turns=None,
        roles=None,
        grounding=None,
        rejected=None,
    )


def chat_roles(dialogue: Dialogue, turn: int, first: int = 0) -> tuple[str, ...]:
    """Return the roles of `dialogue.texts[first:turn]`, where `turn` is the response's index.

    The speaker of the response is the assistant, and every other speaker is the user.
    """
    start, response = max(0, first - dialogue.grounded), turn - dialogue.grounded
    if dialogue.roles is None:
        roles = [("assistant", "user")[distance % 2] for distance in range(response - start, 0, -1)]
    else:
        role_of_speaker = {"tool": "tool", "system": "system", dialogue.roles[response]: "assistant"}
        roles = [role_of_speaker.get(speaker, "user") for speaker in dialogue.roles[start:response]]
    return ("system", *roles) if first < dialogue.grounded else tuple(roles)


@dataclass(frozen=True)
class Examples:
    """The examples of one split, sorted by task, dialogue and turn. A row number identifies an example."""

    dialogues: Sequence[Dialogue]
    tasks: Sequence[Task]
    task: np.ndarray  # each example's index in `tasks`
    dialogue: np.ndarray  # each example's index in `dialogues`
    turn: np.ndarray  # the response's index in `Dialogue.texts`, where any grounding has index 0

    @classmethod
    def cut(cls, dialogues: Sequence[Dialogue], tasks: Sequence[Task], turns: str) -> "Examples":
        cuts = (
            (task_number, number, turn)
            for task_number, task in enumerate(tasks)
            for number, dialogue in enumerate(dialogues)
            for turn in response_turns(dialogue, task, turns)
        )
        return cls(dialogues, tasks, *np.fromiter(cuts, dtype=np.dtype((np.int32, 3))).T)

    def sampled(self, per_task: int) -> "Examples":
        """Sample `per_task` examples of each task.

        The sample is the same in every run. Tasks with the same dialogues and turns get the same sample.
        """
        samples = [np.random.default_rng(0).permutation(rows) for rows in self.rows_by_task().values()]
        rows = np.sort(np.concatenate([sample[:per_task] for sample in samples]))
        return Examples(self.dialogues, self.tasks, self.task[rows], self.dialogue[rows], self.turn[rows])

    def __len__(self) -> int:
        return len(self.turn)

    def units(self) -> np.ndarray:
        """Return an id for each example. The bootstrap resamples examples with the same id together.

        The id is the index of the example's dialogue. Related dialogues that form a group, such as the
        branches of one reply tree, all use the index of the first.
        """
        firsts: dict[str, int] = {}
        numbers = [
            number if dialogue.group is None else firsts.setdefault(dialogue.group, number)
            for number, dialogue in enumerate(self.dialogues)
        ]
        return np.array(numbers)[self.dialogue]

    def rows_by_task(self) -> dict[Task, np.ndarray]:
        return {task: np.flatnonzero(self.task == number) for number, task in enumerate(self.tasks)}

    def task_of(self, row: int) -> Task:
        return self.tasks[self.task[row]]

    def id(self, row: int) -> str:
        return f"{self.dialogue[row]}:{self.turn[row]}"

    def dialogue_of(self, row: int) -> Dialogue:
        return self.dialogues[self.dialogue[row]]

    def past(self, row: int) -> tuple[str, ...]:
        """Return the texts before the response: the grounding, if any, and then the utterances."""
        return self.dialogue_of(row).texts(self.task_of(row).context)[: self.turn[row]]

    def roles(self, row: int) -> tuple[str, ...]:
        """Return the role of each text of the past: `system`, `user`, `assistant` or `tool`."""
        return chat_roles(self.dialogue_of(row), int(self.turn[row]))

    def messages(self, row: int) -> list[dict[str, str]]:
        """Return the past as dicts of `role` and `content`. The grounding has the role `system`."""
        turns = zip(self.roles(row), self.past(row), strict=True)
        return [{"role": role, "content": text} for role, text in turns]

    def utterances(self, row: int) -> list[str]:
        """Return the past without its grounding and other system messages."""
        return [text for role, text in zip(self.roles(row), self.past(row), strict=True) if role != "system"]

    def response(self, row: int) -> str:
        return self.dialogue_of(row).text(self.task_of(row).response, self.turn[row])

    def rejected(self, row: int) -> str | None:
        """Return the reply that was rejected in favour of the response, or None if there is none."""
        dialogue = self.dialogue_of(row)
        is_last_utterance = self.turn[row] == dialogue.grounded + len(dialogue) - 1
        return dialogue.rejected_text(self.task_of(row).response) if is_last_utterance else None

    def labels(self, row: int) -> dict[str, int | None]:
        """Return the response's labels by kind."""
        dialogue = self.dialogue_of(row)
        turn = self.turn[row] - dialogue.grounded
        act, emotion = (labels[turn] if labels else None for labels in (dialogue.acts, dialogue.emotions))
        return {"topic": dialogue.topic, "act": act, "emotion": emotion}

    def label_names(self, row: int) -> dict[str, str]:
        """Return the names of the response's known labels by kind, such as `{"act": "question"}`."""
        return {
            kind: LABELS[kind][label]
            for kind, label in self.labels(row).items()
            if label is not None and 0 <= label < len(LABELS[kind])
        }

    def responses_by_language(self) -> dict[str, set[str]]:
        responses: dict[str, set[str]] = {}
        for task, rows in self.rows_by_task().items():
            responses.setdefault(task.response, set()).update(map(self.response, rows))
        return responses


def cut_splits(splits: Mapping[str, Sequence[Dialogue]], settings: DataSettings) -> dict[str, Examples]:
    """Return each split's examples. Raise UserError if a split has no examples for some task.

    With `data.evaluate_on=valid`, the examples under `test` are cut from the validation split.
    """
    if settings.evaluate_on == "valid":
        splits = {**splits, "test": splits["valid"]}
    examples = {
        split: Examples.cut(dialogues, settings.parsed_tasks, settings.turns)
        for split, dialogues in splits.items()
    }
    for split, cut in examples.items():
        for task, rows in cut.rows_by_task().items():
            if not len(rows):
                raise UserError(
                    f"The {split} split's {len(cut.dialogues)} dialogues give no {task} example with "
                    f"data.turns={settings.turns}. `retort audit` shows the counts."
                )
    if settings.test_examples is not None:
        examples["test"] = examples["test"].sampled(settings.test_examples)
    return examples


@dataclass(frozen=True)
class TrainingLabels:
    """A summary of the labels that a model saw in training, so that it is never given an unseen label."""

    always_unknown: list[str] = field(default_factory=list)  # the kinds of label that were never known
    # If the model hardly saw "unknown" for a kind of label, it gets that kind's most common label instead.
    stand_ins: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, train: Examples, settings: DataSettings) -> "TrainingLabels":
        if not settings.labels:
            return cls()
        rows = [row for row, number in enumerate(train.dialogue) if not train.dialogues[number].added]
        counts = Counter(pair for row in rows for pair in train.labels(row).items())
        always_unknown, stand_ins = [], {}
        for kind, names in LABELS.items():
            if settings.label_dropout == 1 or counts[kind, None] == len(rows):
                always_unknown.append(kind)
            elif settings.label_dropout == 0 and counts[kind, None] < _LEAST_UNKNOWN_SHARE * len(rows):
                by_label = [counts[kind, label] for label in range(len(names))]
                stand_ins[kind] = by_label.index(max(by_label))
        return cls(always_unknown, stand_ins)

    def filled(self, dialogue: Dialogue) -> Dialogue:
        """Return the dialogue with its unknown labels replaced by `stand_ins`."""
        changes: dict[str, Any] = {
            _LABEL_FIELDS[kind]: label if kind == "topic" else (label,) * len(dialogue)
            for kind, label in self.stand_ins.items()
            if getattr(dialogue, _LABEL_FIELDS[kind]) is None
        }
        return replace(dialogue, **changes) if changes else dialogue


def without_labels(dialogue: Dialogue, kinds: Collection[str]) -> Dialogue:
    changes: dict[str, Any] = {
        _LABEL_FIELDS[kind]: None for kind in kinds if getattr(dialogue, _LABEL_FIELDS[kind]) is not None
    }
    return replace(dialogue, **changes) if changes else dialogue


class DividedCorpus:
    """The examples of each split of an audited corpus, with their subsets and labels.

    The subsets are `all`, `leaked` (near copies of training data), `clean` (not leaked) and `novel` (clean,
    and not paraphrases of training data either).

    With `data.evaluate_on=valid`, the name `test` gives the validation split, here and in `corpus`. So no
    stage or system, not even a user-defined one, can reach the real test split.
    """

    def __init__(self, corpus: AuditedCorpus, settings: DataSettings) -> None:
        self.corpus = corpus.with_valid_as_test() if settings.evaluate_on == "valid" else corpus
        self.settings = settings
        self.examples = cut_splits(corpus.splits, settings)

    def split_of_pairs(self, split: str) -> str:
        """Return the name of the split that holds the preference pairs of `train`, `valid` or `test`.

        The pairs of `data.preferences` have their own splits. Otherwise, each split holds its own pairs.
        """
        return PAIR_SPLITS[split] if PAIR_SPLITS.get(split) in self.examples else split

    def in_subset(self, split: str, subset: str) -> np.ndarray:
        """Return whether each example of the split is in the subset."""
        return self.corpus.in_subset(split, subset)[self.examples[split].dialogue]

    @cached_property
    def training_labels(self) -> TrainingLabels:
        # With `data.preferences`, the model knows the corpus's labels only if an ancestor run trained on it.
        split = "train" if self.corpus.inherits_train else self.split_of_pairs("train")
        return TrainingLabels.of(self.examples[split], self.settings)

    def told_labels(self, split: str) -> list[str]:
        """Return the kinds of label whose true values the model is given in this split."""
        if not self.settings.labels or (split == "test" and not self.settings.test_labels):
            return []
        return [kind for kind in LABELS if kind not in self.training_labels.always_unknown]

    def model_input(self, split: str) -> Examples:
        """Return the examples with the labels that the model is given.

        Kinds that are not in `told_labels` become unknown. Unknown labels then get any stand-in from
        `training_labels`, except in the dialogues that the model trains on.
        """
        examples, hidden = self.examples[split], LABELS.keys() - self.told_labels(split)
        if not self.settings.labels:
            return examples
        dialogues = (without_labels(dialogue, hidden) for dialogue in examples.dialogues)
        filled = self.training_labels.filled
        return replace(
            examples,
            dialogues=[
                filled(dialogue) if dialogue.added or split != "train" else dialogue for dialogue in dialogues
            ],
        )

    def described(self, split: str, rows: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """Return a dict for each example in `rows`, with every field of a `Prediction` except the reply.

        If `rows` is None, every example of the split is described.
        """
        examples, leaked, novel = (
            self.examples[split],
            self.in_subset(split, "leaked"),
            self.in_subset(split, "novel"),
        )
        references = self.corpus.references if split == "test" else {}
        return (
            {
                "id": examples.id(row),
                "task": str(examples.task_of(row)),
                "context": list(examples.past(row)),
                "reference": examples.response(row),
                "leaked": bool(leaked[row]),
                "novel": bool(novel[row]),
                "other_references": references.get(str(examples.task_of(row)), {}).get(examples.id(row), []),
                "messages": examples.messages(row),
                "group": examples.dialogue_of(row).group,
                "labels": examples.label_names(row),
            }
            for row in (range(len(examples)) if rows is None else rows)
        )

    def can_choose_on(self, subset: str, split: str = "valid") -> bool:
        """Return whether every task has enough validation examples in the subset for model selection.

        If not, Retort does not fall back to a larger subset, which would overlap the training data and so
        reward memorisation.
        """
        flags, by_task = self.in_subset(split, subset), self.examples[split].rows_by_task().values()
        return all(flags[rows].sum() >= min(MIN_SELECTION_EXAMPLES, len(rows)) for rows in by_task)

    def sample(self, split: str, per_task: int | None, subset: str = "all") -> np.ndarray:
        """Sample at most `per_task` rows of each task from the subset. Every run gets the same sample."""
        random, allowed = np.random.default_rng(0), self.in_subset(split, subset)
        by_task = [rows[allowed[rows]] for rows in self.examples[split].rows_by_task().values()]
        return np.sort(np.concatenate([random.permutation(rows)[:per_task] for rows in by_task]))

    def training_text(self) -> dict[str, set[str]]:
        """Return each language's training responses, including those of runs that this one starts from.

        A language that occurs only in contexts gets the last utterance of each context instead.
        """
        train = self.examples["train"]
        text = train.responses_by_language()
        for task, rows in train.rows_by_task().items():
            if task.context not in text:
                text[task.context] = {last for row in rows for last in train.utterances(row)[-1:]}
        if (pairs := self.examples.get(PAIR_SPLITS["train"])) is not None:
            text[pairs.tasks[0].response].update(map(pairs.response, range(len(pairs))))
        for dialogue in self.corpus.earlier or ():
            for language in text.keys() & dialogue.utterances.keys():
                text[language].update(dialogue.utterances[language][1:])
        return text
