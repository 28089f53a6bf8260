"""The sample files of docs/your-data.md give the examples that the page shows beside them."""

import re
import shlex
from pathlib import Path

import pytest

from datamodules.corpora.custom import CustomOptions, read_file
from datamodules.corpora.sources import Source
from datamodules.examples import Examples
from datamodules.settings import Task
from retort.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "your-data.md").read_text()
SAMPLE = r"Here is `(\S+)`:\n\n```\w+\n([^`]+)```\n\n"
WITH_TABLE = re.findall(SAMPLE + r"\| Context \| Response \|\n\|---\|---\|\n((?:\|.*\n)+)", PAGE)
WITH_COMMAND = re.findall(SAMPLE + r"```sh\nretort (.*)\n```\n\n```text\n([^`]+)```", PAGE)


def test_every_sample_is_checked():
    assert WITH_TABLE and WITH_COMMAND
    assert len(WITH_TABLE) + len(WITH_COMMAND) == PAGE.count("Here is `")


@pytest.mark.parametrize(("name", "text", "table"), WITH_TABLE, ids=[name for name, *_ in WITH_TABLE])
def test_a_sample_gives_the_examples_in_its_table(tmp_path, name, text, table):
    (tmp_path / name).write_text(text)
    examples = Examples.cut(read_file(Source(tmp_path / name), CustomOptions()), [Task("en", "en")], "all")
    rows = [
        f"| {'<br>'.join(examples.past(row))} | {examples.response(row)} |" for row in range(len(examples))
    ]
    assert rows == table.splitlines()


@pytest.mark.parametrize(
    ("name", "text", "command", "shown"), WITH_COMMAND, ids=[name for name, *_ in WITH_COMMAND]
)
def test_a_samples_command_prints_the_lines_shown(tmp_path, monkeypatch, capsys, name, text, command, shown):
    (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")  # the table is wider than the default of 80
    with pytest.raises(SystemExit, match=r"^0$"):
        main(shlex.split(command))
    printed = " ".join(capsys.readouterr().out.split())
    for excerpt in shown.split("...\n"):
        assert " ".join(excerpt.split()) in printed
