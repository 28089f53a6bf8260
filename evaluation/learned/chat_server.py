"""A client for servers with an OpenAI-compatible chat API, which caches each answer as it arrives."""

import json
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event, Lock
from typing import Any

import openai
from openai.types.chat import ChatCompletion
from rich.progress import track

from evaluation.learned.chat_cache import Answer, ChatCache, Messages, Settings
from retort_core.errors import UserError
from retort_core.files import read_json
from retort_core.terminal import notices

log = logging.getLogger(__name__)

_KEY_VARIABLE = "OPENAI_API_KEY"
_COMMON_TOP_LOGPROBS_CAP = 5
_MAX_REFUSED_PROBES = 20
_REFUSALS = (400, 413, 422)  # the statuses that reject one request, not the API key or the model's name
_UNSUPPORTED = re.compile(r"support|unknown|unexpected|unrecogni|deprecat|not (allowed|permitted)")
_RESUME_HINT = " The answers so far are kept in the cache. Run the same command again to continue."


class ChatClient:
    """A client for one model on one server.

    Args:
        url: The server's base URL.
        model: The model's name on the server.
        settings: The request's fields, including `max_tokens`. If the server refuses a field, the client
            falls back to a request that changes or omits that field.
        extra_body: Additional fields, which are always sent unchanged and override `settings`.
        cache: The folder of cached answers.
        concurrency: The number of calls that run in parallel.
        timeout: The time limit of one call, in seconds.
        retries: How often a call is retried after a rate limit, a timeout or a server error.
    """

    def __init__(
        self,
        url: str,
        model: str,
        settings: Settings,
        *,
        extra_body: Settings,
        cache: Path,
        concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
        self.url, self.model, self.extra_body, self.concurrency = url, model, extra_body, concurrency
        self.key = os.environ.get(_KEY_VARIABLE, "").strip()  # the API key
        if not (self.key.isascii() and self.key.isprintable()):  # the client's error would quote the key
            raise UserError(f"{_KEY_VARIABLE} contains an invalid character, such as a line break.")
        # The client requires a key, even though a local server needs none.
        self.client = openai.OpenAI(
            base_url=url, api_key=self.key or "none", timeout=timeout, max_retries=retries
        )
        self.cache = ChatCache(cache, url, model, settings, extra_body)
        self.settings = self.cache.accepted["settings"] if self.cache.accepted else settings
        self._refusals: dict[str, str] = {}  # not cached on disk, since a server's limits may be raised
        self._lock = Lock()

    @property
    def sent(self) -> Settings:
        """The settings that are sent with each question, after any fallbacks."""
        return self.settings | self.extra_body

    def announce(self, questions: Sequence[Messages]) -> None:
        """Log how many calls these questions need, before any call is paid for."""
        if count := len(self._unanswered(questions)):
            log.info("Making %s calls to %s at %s.", f"{count:,}", self.model, self.url)
            log.info("Sending %s.", json.dumps(self.sent))
            if self.cache.accepted and self.settings != self.cache.requested:
                log.info(
                    "The server refused the default settings earlier. To try them again, delete %s.",
                    self.cache.accepted_file,
                )

    def ask(self, questions: Sequence[Messages]) -> None:
        """Fetch the answers that are not cached, all with the same settings."""
        refused_before = len(self._refusals)
        while unanswered := self._unanswered(questions):  # repeats if a fallback has changed the settings
            self._ask_all(unanswered)
        if refusals := list(self._refusals.values())[refused_before:]:
            log.warning(
                "%s refused %s calls. The first error was: %s", self.url, f"{len(refusals):,}", refusals[0]
            )

    def answers(self, questions: Sequence[Messages]) -> list[Answer]:
        """Return each question's answer. A question that the server refuses or filters gets a `refusal`."""
        self.ask(questions)
        return [
            read_json(path)
            if (path := self.cache.find(question, self.settings))
            else Answer(text="", tokens=[], refusal=self._refusals[json.dumps(question)])
            for question in questions
        ]

    def _unanswered(self, questions: Sequence[Messages]) -> list[Messages]:
        distinct = {json.dumps(question): question for question in questions}
        new = [
            question
            for text, question in distinct.items()
            if text not in self._refusals and not self.cache.find(question, self.settings)
        ]
        # A legacy answer was cached by an earlier release, which did not record the request's settings. The
        # cache can reuse such answers only once it knows which settings the server accepts. So one of those
        # questions is asked again first, as a probe. If the server refuses it, the next one is tried.
        may_probe = not self.cache.accepted and len(self._refusals) < _MAX_REFUSED_PROBES
        if may_probe and (probe := next(filter(self.cache.has_legacy_answer, new), None)):
            log.info("Making one call to %s, to find out which settings its cached answers used.", self.url)
            self._ask(probe)
            return self._unanswered(questions)
        return new

    def _ask_all(self, questions: Sequence[Messages]) -> None:
        stopped = Event()

        def ask(question: Messages) -> None:
            try:
                if not stopped.is_set():
                    self._ask(question)
            except BaseException:
                stopped.set()
                raise

        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                calls = as_completed([pool.submit(ask, question) for question in questions])
                quiet = not notices.is_terminal
                for call in track(calls, "Asking", len(questions), console=notices, disable=quiet):
                    call.result()
            finally:
                stopped.set()

    def _ask(self, question: Messages) -> None:
        settings = self.settings
        try:
            answer = self._call(question, settings)
        except openai.APIStatusError as error:
            complaint, status = self._without_api_key(error.message), error.status_code
            if status in (*_REFUSALS, 403) and (fallback := _fallback(settings, error.message)):
                self._fall_back(settings, fallback, complaint)
                self._ask(question)
                return
            if status not in _REFUSALS:
                hint = f" Check the API key in {_KEY_VARIABLE}." if status in (401, 403) else ""
                raise UserError(f"{self.url} failed: {complaint}.{hint}{_RESUME_HINT}") from None
            answer = Answer(text="", tokens=[], refusal=complaint)
        if "refusal" in answer:
            self._refusals[json.dumps(question)] = answer["refusal"]
            return
        self.cache.store(question, settings, answer)
        with self._lock:
            if settings == self.settings:
                self.cache.accept(settings, answer)

    def _call(self, question: Any, settings: Settings) -> Answer:
        try:
            completion = self.client.chat.completions.create(
                model=self.model, messages=question, extra_body=settings | self.extra_body
            )
            if completion.choices and completion.choices[0].message:
                return _answer(completion)
            return Answer(text="", tokens=[], refusal=self._no_message(completion))
        except openai.APITimeoutError:
            raise UserError(f"{self.url} timed out. Raise the timeout setting.{_RESUME_HINT}") from None
        except openai.APIConnectionError as error:
            cause = self._without_api_key(str(error.__cause__ or error))
            raise UserError(f"Cannot reach {self.url}: {cause}.{_RESUME_HINT}") from None
        except (ValueError, TypeError, AttributeError, LookupError):
            raise UserError(
                f"{self.url} sent no chat completion. Check the URL, which usually ends in /v1."
            ) from None

    def _fall_back(self, refused: Settings, fallback: Settings, complaint: str) -> None:
        with self._lock:
            if self.settings == refused:  # otherwise another thread has already fallen back
                self.settings = fallback
                log.warning("%s said: %s. Now sending %s.", self.url, complaint, json.dumps(self.sent))

    def _no_message(self, completion: ChatCompletion) -> str:
        return f"No message in {self._without_api_key(completion.to_json(indent=None, warnings=False))}"

    def _without_api_key(self, text: str) -> str:
        return (text.replace(self.key, f"${_KEY_VARIABLE}") if self.key else text)[:300].rstrip(".")


def _fallback(settings: Settings, complaint: str) -> Settings | None:
    """Return the next settings to try, or None if the server's error names none of the settings."""
    words = complaint.lower()
    is_unsupported = bool(_UNSUPPORTED.search(words))

    def without(*names: str) -> Settings:
        return {name: value for name, value in settings.items() if name not in names}

    if "logprobs" in settings and "logprobs" in words:
        may_be_capped = not is_unsupported or re.search(r"top_logprobs|\b\d\d?\b", words)
        if may_be_capped and settings.get("top_logprobs", 0) > _COMMON_TOP_LOGPROBS_CAP:
            return settings | {"top_logprobs": _COMMON_TOP_LOGPROBS_CAP}
        return without("logprobs", "top_logprobs")
    if "temperature" in settings and "temperature" in words:
        return without("temperature")
    # An error about a long prompt also names max_tokens, so the error must also say "unsupported" or the
    # like. The limit is renamed but never dropped, since it caps the cost.
    if "max_tokens" in settings and "max_tokens" in words and is_unsupported:
        return without("max_tokens") | {"max_completion_tokens": settings["max_tokens"]}
    return None


def _answer(completion: ChatCompletion) -> Answer:
    choice = completion.choices[0]
    tokens = [
        [
            position.token,
            [
                [option.token, option.logprob]
                for option in position.top_logprobs or ()
                if _is_possible(option)
            ],
        ]
        for position in (choice.logprobs and choice.logprobs.content) or ()
    ]
    return Answer(
        text=choice.message.content or "", tokens=tokens, truncated=choice.finish_reason == "length"
    )


def _is_possible(token: Any) -> bool:
    """Return whether the token's probability is above zero."""
    # JSON has no -inf, so servers send null or a huge negative number, such as -9999.
    return token.logprob is not None and token.logprob > -1000
