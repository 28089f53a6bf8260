"""Answers from a server that speaks OpenAI's chat protocol. Each is kept on disk as it arrives."""

import json
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event
from typing import Any

import openai
from rich.progress import track

from retort_core.errors import UserError
from retort_core.files import cache_folder, read_json, text_hash, write_json
from retort_core.terminal import notices

log = logging.getLogger(__name__)

Messages = list[dict[str, str]]
Answer = dict[str, Any]  # `text`, and `tokens`: each with the likeliest in its place, and their logarithms

_KEY = "OPENAI_API_KEY"
_ALTERNATIVES = 10
_REFUSALS = (400, 413, 422)  # of one request, as against the server, the key or the model's name
_KEPT = " The answers so far are kept, so the same command goes on from there."


class ChatServer:
    def __init__(
        self, url: str, model: str, max_tokens: int, concurrency: int, timeout: float, retries: int
    ) -> None:
        self.url, self.model, self.max_tokens, self.concurrency = url, model, max_tokens, concurrency
        self.key = os.environ.get(_KEY, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):  # the client's own error would quote it
            raise UserError(f"{_KEY} holds a character that no key has, such as a line break.")
        # The client insists on a key, and a local server needs none.
        self.client = openai.OpenAI(
            base_url=url, api_key=self.key or "none", timeout=timeout, max_retries=retries
        )
        # By the word that a server's complaint about them has. Reasoning models take none of them.
        self.optional: dict[str, dict[str, Any]] = {
            "logprobs": {"logprobs": True, "top_logprobs": _ALTERNATIVES},
            "temperature": {"temperature": 0},
            "max_tokens": {"max_tokens": max_tokens},
        }
        self.refusals: dict[Path, str] = {}  # not kept on disk, since a server's limits may be raised

    def answers(self, questions: Sequence[Messages]) -> list[Answer | None]:
        """None for a question that the server refuses, as it may a long one."""
        return [None if path in self.refusals else read_json(path) for path in self.ask(questions)]

    def ask(self, questions: Sequence[Messages]) -> list[Path]:
        """Those that are new. Gives the place of each answer."""
        paths = list(map(self._path, questions))
        new = {
            path: question
            for path, question in zip(paths, questions, strict=True)
            if path not in self.refusals and not path.is_file()
        }
        if new:
            log.info("Making %s calls to %s at %s.", f"{len(new):,}", self.model, self.url)
            self._ask_all(new)
        if new and all(path in self.refusals for path in paths):
            raise UserError(f"{self.url} refused every call: {self.refusals[paths[0]]}")
        if refusals := [self.refusals[path] for path in new if path in self.refusals]:
            log.warning("%s refused %s calls, one with: %s", self.url, f"{len(refusals):,}", refusals[0])
        return paths

    def _path(self, question: Messages) -> Path:
        name = text_hash(json.dumps([self.url.rstrip("/"), self.model, self.max_tokens, question]))
        return cache_folder() / "llm_judge" / name[:2] / f"{name[2:]}.json"

    def _ask_all(self, questions: dict[Path, Messages]) -> None:
        stopped = Event()

        def ask(path: Path) -> None:
            try:
                if not stopped.is_set():
                    self._ask(questions[path], path)
            except BaseException:
                stopped.set()
                raise

        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                calls = as_completed([pool.submit(ask, path) for path in questions])
                quiet = not notices.is_terminal
                for call in track(calls, "Judging", len(questions), console=notices, disable=quiet):
                    call.result()
            finally:
                stopped.set()

    def _ask(self, question: Any, path: Path) -> None:
        optional = self.optional.copy()
        settings = {key: value for group in optional.values() for key, value in group.items()}
        try:
            completion = self.client.chat.completions.create(model=self.model, messages=question, **settings)
            answer = _answer(completion)
        except openai.APIStatusError as error:
            complaint = self._without_key(error.message)
            if error.status_code not in _REFUSALS:
                hint = f" The key comes from {_KEY}." * (error.status_code in (401, 403))
                raise UserError(f"{self.url} failed: {complaint}.{hint}{_KEPT}") from None
            if unsupported := _unsupported(complaint, optional):
                for name in unsupported:
                    self.optional.pop(name, None)
                self._ask(question, path)
            else:
                self.refusals[path] = complaint
        except openai.APITimeoutError:
            raise UserError(f"{self.url} timed out. Raise the metric's timeout.{_KEPT}") from None
        except openai.APIConnectionError as error:
            cause = self._without_key(str(error.__cause__ or error))
            raise UserError(f"Cannot reach {self.url}: {cause}.{_KEPT}") from None
        except (ValueError, TypeError, AttributeError, LookupError):
            raise UserError(f"{self.url} sent no chat completion. Such a URL usually ends in /v1.") from None
        else:
            write_json(path, answer, indent=None)

    def _without_key(self, text: str) -> str:
        return (text.replace(self.key, f"${_KEY}") if self.key else text)[:300].rstrip(".")


def _unsupported(complaint: str, optional: dict[str, Any]) -> list[str]:
    """A complaint about a long prompt names `max_tokens` too, so it must also say that it is no setting."""
    words = complaint.lower()
    is_of_settings = any(stem in words for stem in ("support", "unknown", "unexpected", "unrecogni"))
    return [name for name in optional if name in words and (is_of_settings or name == "logprobs")]


def _answer(completion: Any) -> Answer:
    choice = completion.choices[0]
    tokens = [
        [place.token, [[one.token, one.logprob] for one in place.top_logprobs or () if _is_possible(one)]]
        for place in (choice.logprobs and choice.logprobs.content) or ()
    ]
    return {"text": choice.message.content or "", "tokens": tokens}


def _is_possible(token: Any) -> bool:
    """JSON has no minus infinity, so servers write it in several ways."""
    return token.logprob is not None and token.logprob > -1000
