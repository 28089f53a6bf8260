"""A chat server's answers on disk, keyed by everything that was sent for them."""

import json
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from retort_core.files import read_json, text_hash, write_json

Messages = list[dict[str, str]]
Settings = dict[str, Any]  # the fields of a request, other than the model and the messages


class Answer(TypedDict):
    text: str
    tokens: list[Any]  # each token, with the likeliest tokens in its place and their log-probabilities
    truncated: NotRequired[bool]  # by the limit on tokens
    refusal: NotRequired[str]  # why the server gave no text


class Accepted(TypedDict):
    """What a server made of the requested settings."""

    settings: Settings
    gives_logprobs: bool  # some servers accept the request for them, and ignore it


class ChatCache:
    """The answers of one model to one choice of settings, and the fallbacks that its server needed."""

    def __init__(self, folder: Path, url: str, model: str, requested: Settings, extra_body: Settings) -> None:
        self.folder, self.server = folder, [url.rstrip("/"), model]
        self.requested, self.extra_body = requested, extra_body
        self.accepted_file = folder / "settings" / f"{_hash([*self.server, requested, extra_body])}.json"
        self.accepted: Accepted | None = None
        if self.accepted_file.is_file():
            self.accepted = read_json(self.accepted_file)

    def find(self, question: Messages, settings: Settings) -> Path | None:
        """Give the file of an answer that these same settings were sent for."""
        if (path := self._path(question, settings)).is_file():
            return path
        if not self.accepted or self.accepted["settings"] != settings or not self.has_unlabelled(question):
            return None
        # An unlabelled answer's client dropped the settings that were refused, and never replaced one.
        if not settings.items() <= self.requested.items():
            return None
        path = self._unlabelled_path(question)
        is_same = "logprobs" in settings if read_json(path)["tokens"] else not self.accepted["gives_logprobs"]
        return path if is_same else None

    def has_unlabelled(self, question: Messages) -> bool:
        """Say whether there is an answer from before the settings were part of the key."""
        return not self.extra_body and self._unlabelled_path(question).is_file()

    def store(self, question: Messages, settings: Settings, answer: Answer) -> None:
        write_json(self._path(question, settings), answer, indent=None)

    def accept(self, settings: Settings, answer: Answer) -> None:
        """Record that the server answered under these settings, so that later commands start from them."""
        if not self.accepted or self.accepted["settings"] != settings:
            self.accepted = Accepted(settings=settings, gives_logprobs=bool(answer["tokens"]))
            write_json(self.accepted_file, self.accepted)

    def _path(self, question: Messages, settings: Settings) -> Path:
        return self._file(_hash([*self.server, settings | self.extra_body, question]))

    def _unlabelled_path(self, question: Messages) -> Path:
        return self._file(text_hash(json.dumps([*self.server, self.requested["max_tokens"], question])))

    def _file(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name[2:]}.json"


def _hash(content: Any) -> str:
    return text_hash(json.dumps(content, sort_keys=True))
