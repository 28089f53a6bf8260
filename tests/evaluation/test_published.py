from dataclasses import replace

import pytest

from evaluation.scores.published import ExperimentalSetup, published_scores

DAILYDIALOG = ExperimentalSetup("dailydialog", ["en-en"], "hdld", test_dialogues=1000, test_examples=3659)
XDAILYDIALOG = ExperimentalSetup("xdailydialog", ["en-en"], "all", test_dialogues=996, test_examples=6720)


def bleu4(setting, task="en-en"):
    return {row.system: row.scores["bleu4"] for row in published_scores(setting, task)}


def test_hdld_comes_with_its_comparison_systems_and_ablations():
    figures = bleu4(DAILYDIALOG)
    assert len(figures) == 11
    assert (figures["HDLD"], figures["ProphetChat"], figures["Transformer +Intra"]) == (12.02, 8.25, 3.23)


def test_xdailydialog_figures_follow_the_mix_of_tasks_and_run_to_100():
    assert bleu4(XDAILYDIALOG) == {"mBART": 0.9, "mT5": 0.7, "kNN-Chat": 14.4}
    assert bleu4(replace(XDAILYDIALOG, trained_tasks=["zh-zh", "it-it", "en-en", "de-de"]))["kNN-Chat"] == 1.2
    assert bleu4(replace(XDAILYDIALOG, trained_tasks=["zh-en"]), "zh-en")["kNN-Chat"] == 21.1


@pytest.mark.parametrize(
    "setting",
    [
        replace(DAILYDIALOG, turns="all"),
        replace(DAILYDIALOG, test_examples=3000),
        replace(DAILYDIALOG, corpus="opensubtitles"),
        replace(DAILYDIALOG, corpus="custom"),
        replace(XDAILYDIALOG, trained_tasks=["en-en", "it-it", "zh-zh"]),
        replace(XDAILYDIALOG, trained_tasks=["it-en"]),
        replace(XDAILYDIALOG, test_dialogues=100),
        replace(XDAILYDIALOG, turns="hdld"),
    ],
)
def test_another_setting_gets_no_figures(setting):
    assert published_scores(setting, setting.trained_tasks[0]) == []
