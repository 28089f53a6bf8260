"""The results in the XDailyDialog and HDLD papers, and the experimental setups to which they apply.

published.csv holds Tables 2, 4 and 6 of XDailyDialog (Liu et al. 2023), with BLEU and Distinct multiplied
by 100, and Tables 2 and 3 of HDLD (Lv et al. 2023). Its `rated_` columns hold the mean human ratings in
Tables 3, 5 and 7 of XDailyDialog and Table 4 of HDLD.
"""

import csv
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files

_XDAILYDIALOG, _HDLD = "Liu et al. 2023", "Lv et al. 2023"
_RATED = "rated_"
_MULTILINGUAL = {"de-de", "en-en", "it-it", "zh-zh"}
_XDAILYDIALOG_TEST_DIALOGUES = 996
_HDLD_TEST_EXAMPLES = {"dailydialog": 3_659, "opensubtitles": 22_413}


@dataclass(frozen=True)
class ExperimentalSetup:
    """A run's experimental setup, which decides whether a paper's results are comparable with the run's."""

    corpus: str
    trained_tasks: Sequence[str]  # language pairs, such as `zh-en`
    turns: str  # the value of `data.turns`, which chooses the utterances that are used as responses
    test_dialogues: int
    test_examples: int  # per language pair


@dataclass(frozen=True)
class Published:
    paper: str
    system: str
    scores: dict[str, float]


def published_scores(setting: ExperimentalSetup, task: str) -> list[Published]:
    """Return a paper's results for this task, if the corpus, training tasks and test split match."""
    paper, tasks = _paper(setting), set(setting.trained_tasks)
    if paper is None or tasks not in ({task}, _MULTILINGUAL):
        return []
    return [
        Published(paper, system, scores)
        for training, system, figures in _rows(setting.corpus, task)
        if (training == "multilingual") == (len(tasks) > 1)
        and (scores := {name: value for name, value in figures.items() if not name.startswith(_RATED)})
    ]


def published_ratings(corpus: str, task: str, criteria: Collection[str]) -> list[Published]:
    """Return a paper's mean human ratings on this corpus and task, if it used all of these criteria."""
    return [
        Published(
            _XDAILYDIALOG if corpus == "xdailydialog" else _HDLD,
            f"{system} multilingual" if training == "multilingual" else system,
            {name: figures[_RATED + name] for name in criteria},
        )
        for training, system, figures in _rows(corpus, task)
        if all(_RATED + name in figures for name in criteria)
    ]


def _rows(corpus: str, task: str) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Yield each published result as (training, system, scores).

    `training` is `monolingual`, `crosslingual` or `multilingual`.
    """
    table = files("evaluation.scores").joinpath("published.csv").read_text(encoding="utf-8")
    for row in csv.DictReader(table.splitlines()):
        row_corpus, training, row_task, system = (
            row.pop(key) for key in ("corpus", "setting", "task", "system")
        )
        if (row_corpus, row_task) == (corpus, task):
            yield training, system, {name: float(cell) for name, cell in row.items() if cell}


def _paper(setting: ExperimentalSetup) -> str | None:
    if setting.corpus == "xdailydialog":
        matches_paper = setting.turns != "hdld" and setting.test_dialogues == _XDAILYDIALOG_TEST_DIALOGUES
        return _XDAILYDIALOG if matches_paper else None
    matches_paper = setting.turns == "hdld" and setting.test_examples == _HDLD_TEST_EXAMPLES.get(
        setting.corpus
    )
    return _HDLD if matches_paper else None
