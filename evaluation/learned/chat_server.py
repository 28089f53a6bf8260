"""A client for servers with an OpenAI-compatible chat API, which caches each answer as it arrives."""

import json
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Event, Lock
from typing import Any, Protocol
from urllib.parse import urlsplit

import openai
from openai.types.chat import ChatCompletion
from rich.progress import track

from evaluation.learned.chat_cache import Answer, ChatCache, Question, Settings
from retort_core.errors import UserError, require
from retort_core.files import read_json
from retort_core.terminal import notices

log = logging.getLogger(__name__)

VARYING_SEED = "varies"  # if the setting `seed` has this value, each question is sent with its own seed

_KEY_VARIABLE = "OPENAI_API_KEY"
_COMMON_TOP_LOGPROBS_CAP = 5
_MAX_REFUSED_PROBES = 20
_REFUSAL_STATUSES = (400, 413, 422)  # these reject one request, not the API key or the model's name
_FAILED_ENDINGS = ("content_filter", "error", "abort")  # values of `finish_reason`
_UNSUPPORTED = re.compile(r"support|unknown|unexpected|unrecogni|deprecat|not (allowed|permitted)")
_RESUME_HINT = " The answers so far are kept in the cache. Run the same command again to continue."


class ServerOptions(Protocol):
    """The settings that say how to call a server."""

    url: str | None  # the server's base URL
    concurrency: int  # the number of calls that run in parallel
    timeout: float  # the time limit of one call, in seconds
    retries: int  # how often a call is retried after a rate limit, a timeout or a server error
    extra_body: Settings  # additional fields, which are always sent unchanged


def check_server_options(options: ServerOptions, section: str) -> None:
    """Raise a UserError for a bad option. `section` is the options' place in the config, such as `model`."""
    url = options.url or ""
    if "@" in url or "?" in url:  # the URL is saved with the run; the message must not quote it either
        raise UserError(f"{section}.url must hold no password or query. Put the API key in {_KEY_VARIABLE}.")
    require(_is_http_address(url), f"{section}.url", url, "an address such as http://localhost:8080/v1")
    for name in ("concurrency", "timeout"):
        require(getattr(options, name) > 0, f"{section}.{name}", getattr(options, name), "above 0")
    require(options.retries >= 0, f"{section}.retries", options.retries, "0 or more")
    for name in ("model", "messages", "stream"):
        if name in options.extra_body:
            raise UserError(f"{section}.extra_body cannot set {name}. Remove that key.")


def _is_http_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


class ChatClient:
    """A client for one model on one server.

    Args:
        options: The server's options, which must have passed `check_server_options`.
        model: The model's name on the server.
        settings: The request's fields, including `max_tokens`. If the server refuses a field, the client
            falls back to a request that changes or omits that field. `options.extra_body` overrides these.
        cache: The folder of cached answers.
    """

    def __init__(self, options: ServerOptions, model: str, settings: Settings, cache: Path) -> None:
        assert options.url  # without a URL, the openai library would choose a server
        self.url, self.model = options.url, model
        self.extra_body, self.concurrency = options.extra_body, options.concurrency
        self.key = os.environ.get(_KEY_VARIABLE, "").strip()  # the API key
        if not (self.key.isascii() and self.key.isprintable()):  # the library's error would quote the key
            raise UserError(f"{_KEY_VARIABLE} contains an invalid character, such as a line break.")
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key=self.key or "none",  # the library requires a key, even though a local server needs none
            timeout=options.timeout,
            max_retries=options.retries,
            # A redirect would send the dialogues to an address that the user did not give.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self.cache = ChatCache(cache, self.url, model, settings, self.extra_body)
        self.settings = self.cache.accepted["settings"] if self.cache.accepted else settings
        self._refusals: dict[str, str] = {}  # not cached on disk, since a server's limits may be raised
        self._lock = Lock()

    @property
    def sent(self) -> Settings:
        """The settings that are sent with each question, after any fallbacks."""
        return self.settings | self.extra_body

    def announce(self, questions: Sequence[Question]) -> int:
        """Log and return how many calls these questions need, before any call is paid for."""
        if count := len(self._unanswered(questions)):
            log.info("Making %s calls to %s at %s.", f"{count:,}", self.model, self.url)
            log.info("Sending %s.", json.dumps(self.sent))
            if self.cache.accepted and self.settings != self.cache.requested:
                log.info(
                    "The server refused the default settings earlier. To try them again, delete %s.",
                    self.cache.accepted_file,
                )
        return count

    def ask(self, questions: Sequence[Question]) -> None:
        """Fetch the answers that are not cached, all with the same settings."""
        refused_before = len(self._refusals)
        while unanswered := self._unanswered(questions):  # repeats if a fallback has changed the settings
            self._ask_all(unanswered)
        if refusals := list(self._refusals.values())[refused_before:]:
            log.warning(
                "%s refused %s calls. The first error was: %s", self.url, f"{len(refusals):,}", refusals[0]
            )

    def answers(self, questions: Sequence[Question]) -> list[Answer]:
        """Return each question's answer. A question that the server refuses or filters gets a `refusal`."""
        self.ask(questions)
        return [
            read_json(path)
            if (path := self.cache.find(question, self.settings))
            else Answer(text="", tokens=[], refusal=self._refusals[json.dumps(question)])
            for question in questions
        ]

    def _unanswered(self, questions: Sequence[Question]) -> list[Question]:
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

    def _ask_all(self, questions: Sequence[Question]) -> None:
        stopped = Event()

        def ask(question: Question) -> None:
            try:
                if not stopped.is_set():
                    self._ask(question)
            except BaseException:
                stopped.set()
                raise

        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                calls = as_completed([pool.submit(ask, question) for question in questions])
                quiet = len(questions) == 1 or not notices.is_terminal
                for call in track(calls, "Asking", len(questions), console=notices, disable=quiet):
                    call.result()
            finally:
                stopped.set()

    def _ask(self, question: Question) -> None:
        initial_settings = self.settings
        answer, settings, complaints = self._call_with_fallbacks(question, initial_settings)
        if "refusal" in answer:
            self._refusals[json.dumps(question)] = answer["refusal"]
            return
        self.cache.store(question, settings, answer)
        with self._lock:
            # Adopt a fallback only after it has worked, since an error that seems to name a setting may just
            # quote a dialogue's word, such as "temperature". Skip this if another thread fell back first.
            if complaints and self.settings == initial_settings:
                self.settings = settings
                log.warning(
                    "%s said: %s. Now sending %s.", self.url, "; ".join(complaints), json.dumps(self.sent)
                )
            if settings == self.settings:
                self.cache.accept(settings, answer)

    def _call_with_fallbacks(
        self, question: Question, settings: Settings
    ) -> tuple[Answer, Settings, list[str]]:
        """Return the answer or refusal, the settings of the last try, and the errors of any earlier tries."""
        complaints: list[str] = []
        while True:
            try:
                return self._call(question, settings), settings, complaints
            except openai.APIStatusError as error:
                complaint, status = self._without_api_key(error.message), error.status_code
                if status in (*_REFUSAL_STATUSES, 403) and (fallback := _fallback(settings, error.message)):
                    settings = fallback
                    complaints.append(complaint)
                elif status in _REFUSAL_STATUSES:
                    return Answer(text="", tokens=[], refusal=complaint), settings, complaints
                else:
                    hint = f" Check the API key in {_KEY_VARIABLE}." if status in (401, 403) else ""
                    raise UserError(f"{self.url} failed: {complaint}.{hint}{_RESUME_HINT}") from None

    def _call(self, question: Question, settings: Settings) -> Answer:
        if settings.get("seed") == VARYING_SEED:
            settings = settings | {"seed": question.seed}
        try:
            completion = self.client.chat.completions.create(
                model=self.model, messages=question.messages, extra_body=settings | self.extra_body
            )
            if _has_answer(completion):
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
    for name in ("top_k", "top_p", "seed", "temperature"):
        if name in settings and name in words:
            return without(name)
    # An error about a long prompt also names max_tokens, so the error must also say "unsupported" or the
    # like. The fallback sends the limit under its newer name. It never drops the limit, which caps the cost.
    if "max_tokens" in settings and "max_tokens" in words and is_unsupported:
        return without("max_tokens") | {"max_completion_tokens": settings["max_tokens"]}
    return None


def is_unfinished_thought(answer: Answer) -> bool:
    """Return whether the answer was truncated during the model's thinking.

    A server either leaves the thinking out of the text, or starts the text with it.
    """
    return answer.get("truncated", False) and not text_after_thought(answer)


def text_after_thought(answer: Answer) -> str:
    """Return the answer's text without any leading `<think>` block."""
    text = answer["text"].strip()
    return text.partition("</think>")[2].strip() if text.startswith("<think>") else text


def _has_answer(completion: ChatCompletion) -> bool:
    """Return False if the server filtered the call, or the model refused it or failed partway."""
    if not completion.choices or not (choice := completion.choices[0]).message:
        return False
    # Null content counts as an answer if the model spent all of its tokens on thinking. That call was paid
    # for, so its answer should be cached.
    has_content = choice.message.content is not None or choice.finish_reason == "length"
    return has_content and choice.finish_reason not in _FAILED_ENDINGS


def _answer(completion: ChatCompletion) -> Answer:
    choice = completion.choices[0]
    positions = (choice.logprobs and choice.logprobs.content) or ()
    tokens = [
        [
            position.token,
            [
                [option.token, option.logprob]
                for option in position.top_logprobs or ()
                if _is_possible(option)
            ],
        ]
        for position in positions
    ]
    # JSON can hold half of a surrogate pair, which no UTF-8 file can store.
    text = (choice.message.content or "").encode(errors="replace").decode()
    answer = Answer(text=text, tokens=tokens, truncated=choice.finish_reason == "length")
    if positions:
        answer["log_probability"] = sum(position.logprob for position in filter(_is_possible, positions))
    return answer


def _is_possible(token: Any) -> bool:
    """Return whether the token's probability is above zero."""
    # JSON has no -inf, so servers send null or a huge negative number, such as -9999.
    return token.logprob is not None and token.logprob > -1000
