"""A disk cache of a chat server's answers, keyed by the whole request.

Earlier releases left most of the request's settings out of the cache key. Their answers are called
"legacy" here, and are reused only when it is certain that they were made with the current settings.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from retort_core.files import read_json, text_hash, write_json

Messages = list[dict[str, str]]
Settings = dict[str, Any]  # the fields of a request, other than the model and the messages


class Question(NamedTuple):
    """The parts of a request that differ from call to call."""

    messages: Messages
    seed: int | None = None  # for sampling; the same messages get a separate answer for each seed


class Answer(TypedDict):
    text: str
    tokens: list[Any]  # each token, with the most likely alternatives and their log-probabilities
    log_probability: NotRequired[float]  # of the whole answer, if the server gave log-probabilities
    truncated: NotRequired[bool]  # whether the answer reached the token limit
    refusal: NotRequired[str]  # why the server gave no text


class Accepted(TypedDict):
    """The settings that a server accepted: those requested, with any refused ones changed or dropped."""

    settings: Settings
    gives_logprobs: bool  # some servers accept a request for log-probabilities but return none


class ChatCache:
    """The cached answers for one model and requested settings, and the settings that its server accepted."""

    def __init__(self, folder: Path, url: str, model: str, requested: Settings, extra_body: Settings) -> None:
        self.folder, self.server = folder, [url.rstrip("/"), model]
        self.requested, self.extra_body = requested, extra_body
        self.accepted_file = folder / "settings" / f"{_hash([*self.server, requested, extra_body])}.json"
        self.accepted: Accepted | None = None
        if self.accepted_file.is_file():
            self.accepted = read_json(self.accepted_file)

    def find(self, question: Question, settings: Settings) -> Path | None:
        """Return the file of the cached answer to this question under these settings, if there is one."""
        if (path := self._path(question, settings)).is_file():
            return path
        if not self.accepted or self.accepted["settings"] != settings or not self.has_legacy_answer(question):
            return None
        # Earlier releases could drop a setting that the server refused, but never changed its name or value.
        # So a legacy answer was made with a subset of the requested settings.
        if not settings.items() <= self.requested.items():
            return None
        path = self._legacy_path(question)
        # The answer must have log-probabilities if, and only if, these settings would give them.
        is_same = "logprobs" in settings if read_json(path)["tokens"] else not self.accepted["gives_logprobs"]
        return path if is_same else None

    def has_legacy_answer(self, question: Question) -> bool:
        """Return whether an earlier release cached an answer to this question."""
        return not self.extra_body and self._legacy_path(question).is_file()

    def store(self, question: Question, settings: Settings, answer: Answer) -> None:
        write_json(self._path(question, settings), answer, indent=None)

    def accept(self, settings: Settings, answer: Answer) -> None:
        """Record that the server accepted these settings, so that later commands start with them."""
        if not self.accepted or self.accepted["settings"] != settings:
            self.accepted = Accepted(settings=settings, gives_logprobs=bool(answer["tokens"]))
            write_json(self.accepted_file, self.accepted)

    def _path(self, question: Question, settings: Settings) -> Path:
        seed = {} if question.seed is None else {"seed": question.seed}
        return self._file(_hash([*self.server, settings | self.extra_body | seed, question.messages]))

    def _legacy_path(self, question: Question) -> Path:
        key = [*self.server, self.requested["max_tokens"], question.messages]
        return self._file(text_hash(json.dumps(key)))

    def _file(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name[2:]}.json"


def _hash(content: Any) -> str:
    return text_hash(json.dumps(content, sort_keys=True))
