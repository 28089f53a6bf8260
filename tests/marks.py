"""Marks for the cases of a parametrised test."""

import pytest


def for_release(*cases):
    """Leave these cases to `make test-release`. The test must keep a case that `make test` runs."""
    return [pytest.param(case, marks=pytest.mark.release) for case in cases]
