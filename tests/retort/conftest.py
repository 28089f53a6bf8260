import pytest


@pytest.fixture
def without_report(monkeypatch):
    """The page takes longer to draw than a small run takes, and has tests of its own."""
    monkeypatch.setattr("retort.pipeline.stages.write_run_report", lambda folder: None)
