"""A conversation in the terminal."""

import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from datamodules.dialogue import LABELS
from lightning_modules.knn.evidence import Explanation
from retort.reports.display import plain
from retort.trained import TrainedRun
from retort_core.errors import UserError, suggestion
from retort_core.files import write_text

log = logging.getLogger(__name__)

# The help for each command. It starts with NAME or FILE if the command requires an argument.
_COMMANDS = {
    "/why": "show where the last reply came from",
    "/task": "NAME: start a new conversation in another of the run's tasks",
    **{f"/{kind}": f"NAME: unknown, {', '.join(names)}" for kind, names in LABELS.items()},
    "/new": "start a new conversation",
    "/save": "FILE: write the transcript",
    "/help": "show this list (to send a message that starts with /, type //)",
    "/quit": "leave the chat (or press Ctrl-D)",
}


class Conversation:
    def __init__(
        self, trained: TrainedRun, task: str | None, labels: dict[str, str | None], console: Console
    ) -> None:
        self.trained, self.console = trained, console
        self.choices: dict[str, Any] = {}  # the task, persona and labels that replies are conditioned on
        self.turns: list[str] = []
        self.explanation: Explanation | None = None  # the last reply, with the evidence that /why shows
        self._choose(task=task or ("en-en" if "en-en" in trained.tasks else trained.tasks[0]), **labels)

    def run(self) -> None:
        self.console.print(plain(f"Task {self.choices['task']}. /help lists the commands.", "dim"))
        is_interactive = sys.stdin.isatty()
        if is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401 (gives `input` its line editing)
        with suppress(EOFError, KeyboardInterrupt):
            while (line := input("You: " if is_interactive else "").strip()) != "/quit":
                try:
                    if line.startswith("/") and not line.startswith("//"):
                        self._run_command(*line.partition(" ")[::2])
                    elif line:
                        # Encoding and decoding replaces any invalid bytes from the terminal.
                        self._answer(line.removeprefix("/").encode(errors="replace").decode())
                except UserError as error:
                    log.error("%s", error)

    def _choose(self, **choices: Any) -> None:
        self.trained.queries([], **self.choices | choices)  # validates the choices before they are stored
        self.choices |= choices

    def _answer(self, message: str) -> None:
        context = [*self.turns, message]
        self.explanation = self.trained.explained(*self.trained.queries([context], **self.choices))
        self.turns = [*context, self.explanation.reply]
        self.console.print(plain(f"Bot: {self.explanation.reply}", "bold"))

    def _run_command(self, command: str, argument: str) -> None:
        if command not in _COMMANDS:
            raise UserError(f"There is no command {command}.{suggestion(command, _COMMANDS)}")
        if _COMMANDS[command].startswith(("NAME", "FILE")) and not argument:
            raise UserError(f"Use {command} {_COMMANDS[command]}.")
        if command == "/task" or command[1:] in LABELS:
            self._choose(**{command[1:]: argument.strip()})
        if command in ("/new", "/task"):
            self.turns, self.explanation = [], None
        elif command == "/why":
            self._show_evidence()
        elif command == "/save":
            self._save(Path(argument.strip()).expanduser())
        elif command == "/help":
            for name, meaning in _COMMANDS.items():
                self.console.print(plain(f"{name} {meaning}"))

    def _show_evidence(self) -> None:
        if self.explanation is None or not (self.explanation.tokens or self.explanation.evidence):
            raise UserError("/why needs a reply from a system that gives evidence, such as kNN or exemplars.")
        evidence = dict(self.explanation.evidence)
        for exemplar in evidence.pop("exemplars", ()):
            exchange = f"{exemplar['context'][-1]} → {exemplar['response']}"
            self.console.print(plain(f"Exemplar {exemplar['id']}: {exchange}"))
        for key, value in evidence.items():
            self.console.print(plain(f"{key}: {value}"))
        if not self.explanation.tokens:
            return
        table = Table("Token", "Model", "kNN", "Mixed", "Training dialogue", box=box.SIMPLE_HEAD)
        for token in self.explanation.tokens:
            sources = [
                f"{origin.dialogue + 1}: {origin.context} → {origin.response}" for origin in token.origins[:1]
            ]
            probabilities = (f"{value:.2f}" for value in (token.model, token.knn, token.mixed))
            table.add_row(plain(token.text), *probabilities, plain("".join(sources)))
        self.console.print(table)

    def _save(self, path: Path) -> None:
        if path.exists():
            raise UserError(f"{path} exists. Choose another name.")
        # A transcript may go to human raters, so it does not say which model replied.
        write_text(
            path, "".join(f"{('Person', 'Bot')[turn % 2]}: {text}\n" for turn, text in enumerate(self.turns))
        )
        self.console.print(plain(f"Saved {len(self.turns)} turns to {path}.", "dim"))
