import pytest

from study_tables import BLOCK, PAGE, SCORES_DIR, with_current_tables

BLOCKS = list(BLOCK.finditer(PAGE.read_text("utf-8")))
USUAL = "retrieval_dailydialog_small"  # Each study takes seconds, so the others are release checks.


def test_the_results_page_has_tables_for_each_kept_study():
    assert {block[2] for block in BLOCKS} == {folder.name for folder in SCORES_DIR.iterdir()} >= {USUAL}


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block[0], id=block[2], marks=() if block[2] == USUAL else pytest.mark.release)
        for block in BLOCKS
    ],
)
def test_the_results_page_has_the_tables_that_the_kept_scores_give(block):
    assert block == with_current_tables(block), "run python benchmarks/study_tables.py"
