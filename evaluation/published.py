"""The figures that the two papers print, and the settings to which they apply.

published.csv restates Tables 2, 4 and 6 of XDailyDialog (Liu et al. 2023), with BLEU and Distinct multiplied
by 100, and Tables 2 and 3 of HDLD (Lv et al. 2023).
"""

import csv
from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files

_MULTILINGUAL = {"de-de", "en-en", "it-it", "zh-zh"}
_XDAILYDIALOG_TEST_DIALOGUES = 996
_HDLD_TEST_EXAMPLES = {"dailydialog": 3_659, "opensubtitles": 22_413}


@dataclass(frozen=True)
class Setting:
    corpus: str
    trained_tasks: Collection[str]
    turns: str
    test_dialogues: int
    test_examples: int  # of one task


@dataclass(frozen=True)
class Published:
    paper: str
    system: str
    scores: dict[str, float]


def published_scores(setting: Setting, task: str) -> list[Published]:
    """A paper's rows for this task, if the corpus, the mix of tasks and the test split are that paper's."""
    paper, tasks = _paper(setting), set(setting.trained_tasks)
    if paper is None or tasks not in ({task}, _MULTILINGUAL):
        return []
    table = files("evaluation").joinpath("published.csv").read_text(encoding="utf-8")
    rows = []
    for row in csv.DictReader(table.splitlines()):
        corpus, mix, row_task, system = (row.pop(key) for key in ("corpus", "setting", "task", "system"))
        if (corpus, row_task, mix == "multilingual") == (setting.corpus, task, len(tasks) > 1):
            rows.append(Published(paper, system, {name: float(cell) for name, cell in row.items() if cell}))
    return rows


def _paper(setting: Setting) -> str | None:
    if setting.corpus == "xdailydialog":
        theirs = setting.turns != "hdld" and setting.test_dialogues == _XDAILYDIALOG_TEST_DIALOGUES
        return "Liu et al. 2023" if theirs else None
    theirs = setting.turns == "hdld" and setting.test_examples == _HDLD_TEST_EXAMPLES.get(setting.corpus)
    return "Lv et al. 2023" if theirs else None
