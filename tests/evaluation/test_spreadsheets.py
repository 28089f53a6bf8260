import csv

import pytest

from evaluation.spreadsheets import csv_text


def read_back(cell):
    return next(csv.reader(csv_text([[cell]]).splitlines(keepends=True)))[0]


@pytest.mark.parametrize(
    "text", ["=1+1", " =A1", "+1 for you", "- so?", "@SUM(A1)", "＝1", "007", "1/2", "50%"]
)
def test_text_that_a_spreadsheet_would_change_is_marked(text):
    assert read_back(text) == f"'{text}"


@pytest.mark.parametrize("text", ["50% & $x_1$", "<script>", 'He said "1=1", twice;\nthen left.', "好"])
def test_other_text_is_unchanged(text):
    assert read_back(text) == text


def test_a_negative_score_stays_a_number():
    assert read_back(-0.5) == "-0.5"
