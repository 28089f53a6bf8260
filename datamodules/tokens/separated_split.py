"""Prompts for a causal model that has no chat template."""

import numpy as np

from datamodules.examples import Examples
from datamodules.settings import DataSettings
from datamodules.tokens.causal_split import CausalSplit
from datamodules.tokens.tokenizer import DialogueTokenizer

_ROLES = ("assistant", "user")  # by the distance from the response


class SeparatedSplit(CausalSplit):
    """Each utterance is encoded once, and the layout's separators stand between them."""

    def __init__(self, examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> None:
        separators = tokenizer.layout.separators or {}
        self.separators = {key: np.array(ids, np.int32) for key, ids in separators.items()}
        super().__init__(examples, tokenizer, settings)

    def _frames(self) -> tuple[int, int]:
        def longest(before: str) -> int:
            return max(len(ids) for key, ids in self.separators.items() if key.startswith(before))

        controls, _ = super()._frames()
        return controls + longest("start") + longest("system"), max(map(longest, _ROLES)) - 1

    def _sharing_keys(self, rows: np.ndarray, first: np.ndarray) -> list[np.ndarray]:
        separators, tasks = self.layout.separators or {}, self.examples.task[rows]
        pairs = [
            ("user>assistant", "assistant>user"),
            *((f"{before}>user", f"{before}>assistant") for before in ("start", "system")),
        ]
        has_roles = any(separators[one] != separators[other] for one, other in pairs)
        translates = np.array([task.context != task.response for task in self.examples.tasks])[tasks]
        sides = self.response[rows] % 2 * has_roles
        return [tasks, first[rows], sides, translates * rows, self.pinned[rows]]

    def _prompt(self, row: int, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        past, cut = self.text[self.examples.task_of(row).context], self.response[row]
        said = [("system", self._grounding(row))] if self.pinned[row] else []
        for turn in range(first[row], cut):
            is_grounding = self.grounded[row] and turn == self.opening[row]
            said.append(("system" if is_grounding else _ROLES[(cut - turn) % 2], past.span(turn, turn + 1)))
        parts, before = [], "start"
        for role, tokens in said:
            parts += [self.separators[f"{before}>{role}"], tokens[:-1]]
            before = role
        parts.append(self.separators[f"{before}>assistant"])
        numbers = [place // 2 if place % 2 else -1 for place in range(len(parts))]
        return np.concatenate(parts), np.repeat(numbers, list(map(len, parts)))
