"""The text of `--help`, for every command and subcommand."""

import re
import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from retort.cli import app
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides


def commands_under(words, command):
    yield words, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands_under(f"{words} {name}", subcommand)


COMMANDS = dict(commands_under("retort", get_command(app)))


def parsed(words):
    """Return the arguments that a command line gives to its command, without running that command."""
    command, (name, *arguments) = COMMANDS["retort"], words
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    return command.make_context(name, arguments).params


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_one_example_that_parses(name):
    shown = CliRunner().invoke(app, [*name.split()[1:], "--help"], env={"COLUMNS": "200"}).stdout
    (example,) = re.findall("Example: (.*)", re.sub(r"\x1b\[[\d;]*m", "", shown))
    assert example.startswith(f"{name} ")
    arguments = parsed(shlex.split(example))
    settings = arguments.get("settings") or [word for word in arguments.get("words", ()) if "=" in word]
    compose_config(parse_overrides(list(settings)), None)


def test_every_argument_and_option_has_help():
    assert {"retort train", "retort ratings score"} < COMMANDS.keys()
    parameters = [(name, parameter) for name, command in COMMANDS.items() for parameter in command.params]
    assert [(name, parameter.name) for name, parameter in parameters if not parameter.help] == []
