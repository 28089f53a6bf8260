"""Examples: a dialogue cut in two, read in a task's languages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from datamodules.dialogue import Dialogue
from datamodules.settings import DataSettings, Task
from retort_core.errors import UserError

HDLD_PAST_WORDS = 100


def response_turns(dialogue: Dialogue, task: Task, turns: str) -> list[int]:
    """The places in `dialogue.texts` of the utterances that serve as responses under `data.turns`."""
    kept: Sequence[int]
    turns, grounded = dialogue.turns or turns, dialogue.grounded
    count = grounded + len(dialogue)
    if dialogue.added:
        kept = range(1, count) if dialogue.utterances.keys() >= set(task) else ()
    elif turns == "released":
        kept = range(1, count - (task.context == task.response), 2)
    elif turns == "hdld":
        # English words where there are any: all tasks then share their cuts, and Chinese has no spaces.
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
    """For `data.turns=reversed`, which reads no grounding and may predict any utterance."""
    return replace(
        dialogue,
        utterances={language: text[::-1] for language, text in dialogue.utterances.items()},
        acts=dialogue.acts and dialogue.acts[::-1],
        emotions=dialogue.emotions and dialogue.emotions[::-1],
        response_turns=None,
        roles=None,
        grounding=None,
    )


def chat_roles(dialogue: Dialogue, turn: int, first: int = 0) -> tuple[str, ...]:
    """The roles of `dialogue.texts` from `first` up to the response at `turn`.

    Whoever gives the response is the assistant, and every other speaker is the user.
    """
    start, said = max(0, first - dialogue.grounded), turn - dialogue.grounded
    if dialogue.roles is None:
        roles = [("assistant", "user")[distance % 2] for distance in range(said - start, 0, -1)]
    else:
        as_seen = {"tool": "tool", "system": "system", dialogue.roles[said]: "assistant"}
        roles = [as_seen.get(speaker, "user") for speaker in dialogue.roles[start:said]]
    return ("system",) * (first < dialogue.grounded) + tuple(roles)


@dataclass(frozen=True)
class Examples:
    """Every example of one split, by task, then dialogue, then turn. An example is a row number."""

    dialogues: Sequence[Dialogue]
    tasks: Sequence[Task]
    task: np.ndarray
    dialogue: np.ndarray
    turn: np.ndarray  # the response's place in `Dialogue.texts`, which counts any grounding as 0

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
        """The same sample in every run, and in every task that has the same cuts."""
        samples = [np.random.default_rng(0).permutation(rows) for rows in self.rows_by_task().values()]
        rows = np.sort(np.concatenate([sample[:per_task] for sample in samples]))
        return Examples(self.dialogues, self.tasks, self.task[rows], self.dialogue[rows], self.turn[rows])

    def __len__(self) -> int:
        return len(self.turn)

    def units(self) -> np.ndarray:
        """Return each example's resampling unit: its dialogue's number, or the first in its group."""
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
        """The texts before the response: any grounding, then the utterances."""
        return self.dialogue_of(row).texts(self.task_of(row).context)[: self.turn[row]]

    def roles(self, row: int) -> tuple[str, ...]:
        """For each text of the past: `system`, `user`, `assistant` or `tool`."""
        return chat_roles(self.dialogue_of(row), int(self.turn[row]))

    def messages(self, row: int) -> list[dict[str, str]]:
        """Return the past as `role` and `content`. Grounding has the role `system`."""
        turns = zip(self.roles(row), self.past(row), strict=True)
        return [{"role": role, "content": text} for role, text in turns]

    def utterances(self, row: int) -> list[str]:
        """Return the past without its grounding and other system messages."""
        return [text for role, text in zip(self.roles(row), self.past(row), strict=True) if role != "system"]

    def response(self, row: int) -> str:
        return self.dialogue_of(row).text(self.task_of(row).response, self.turn[row])

    def labels(self, row: int) -> dict[str, int | None]:
        """Of the response, by kind."""
        dialogue = self.dialogue_of(row)
        turn = self.turn[row] - dialogue.grounded
        act, emotion = (labels[turn] if labels else None for labels in (dialogue.acts, dialogue.emotions))
        return {"topic": dialogue.topic, "act": act, "emotion": emotion}

    def responses_by_language(self) -> dict[str, set[str]]:
        responses: dict[str, set[str]] = {}
        for task, rows in self.rows_by_task().items():
            responses.setdefault(task.response, set()).update(map(self.response, rows))
        return responses


def cut_splits(splits: Mapping[str, Sequence[Dialogue]], settings: DataSettings) -> dict[str, Examples]:
    """Each split's examples; a split that has none for some task is refused."""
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
