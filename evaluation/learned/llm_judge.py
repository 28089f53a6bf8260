"""`llm_judge`: an LLM's grade for a reply, from 0 to 2, under one of the papers' rating criteria."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from evaluation.learned.chat_cache import Answer, Messages
from evaluation.learned.chat_server import ChatClient
from evaluation.learned.rubric import RUBRICS, grade_in, messages
from evaluation.metric import Metric, Replies
from evaluation.predictions import Prediction
from retort_core.errors import UserError, require, require_choice
from retort_core.files import cache_folder, text_hash

_FIRST_CALLS = 3  # enough calls to notice that a model spends all of its tokens on thinking
_TRIAL_CALLS = 20  # stop if the judge grades none of this many replies


@dataclass
class LlmJudgeOptions:
    url: str | None = None
    model: str | None = None
    criterion: str = "appropriateness"
    context_turns: int = 20  # how many of the context's latest turns the LLM sees
    max_tokens: int = 8  # the limit on the length of the LLM's answer
    concurrency: int = 8  # parallel calls
    timeout: float = 60  # seconds per call
    retries: int = 5
    extra_body: dict[str, Any] = field(default_factory=dict)  # additional fields for each request


class LlmJudge(Metric):
    costly = True
    value_range = (0, 2)

    def __init__(self, options: LlmJudgeOptions) -> None:
        if not options.url or not options.model:
            raise UserError(
                "Set metrics.llm_judge.url to a server, such as http://localhost:8080/v1, and "
                "metrics.llm_judge.model to a model on that server. The contexts and replies will be sent "
                "there."
            )
        _check_url(options.url)
        require_choice("metrics.llm_judge.criterion", options.criterion, RUBRICS)
        for name in ("context_turns", "max_tokens", "concurrency", "timeout"):
            value = getattr(options, name)
            require(value > 0, f"metrics.llm_judge.{name}", value, "above 0")
        require(options.retries >= 0, "metrics.llm_judge.retries", options.retries, "0 or more")
        for name in ("model", "messages", "stream"):
            if name in options.extra_body:
                raise UserError(f"metrics.llm_judge.extra_body cannot set {name}. Remove that key.")
        self.criterion, self.turns = RUBRICS[options.criterion], options.context_turns
        self.title = f"LLM-{options.criterion}"
        asked = [messages(self.criterion, [], ""), self.turns, options.max_tokens]
        self.rubric = f"{options.model}, rubric {text_hash(json.dumps(asked))[:12]}"
        self.requested = {
            "logprobs": True,
            "top_logprobs": 10,
            "temperature": 0,
            "max_tokens": options.max_tokens,
        }
        self.server = ChatClient(
            options.url,
            options.model,
            self.requested,
            extra_body=options.extra_body,
            cache=cache_folder() / "llm_judge",
            concurrency=options.concurrency,
            timeout=options.timeout,
            retries=options.retries,
        )
        self.identity, self.has_graded = self._identity(), False

    def prepare(self, rows: Sequence[Prediction]) -> None:
        self._ask(self._questions(rows))

    def values(self, replies: Replies) -> list[float | None]:
        questions = self._questions(replies)
        self._ask(questions)
        return list(map(grade_in, self.server.answers(questions)))

    def _ask(self, questions: Sequence[Messages]) -> None:
        self.server.announce(questions)
        if questions and not self.has_graded:
            self._require_a_grade(questions)
            self.has_graded = True
        self.server.ask(questions)
        self.identity = self._identity()  # the server may have refused a setting

    def _identity(self) -> str:
        """Describe the model, prompt and settings. Runs' grades are compared only if this text is equal."""
        if self.server.sent == self.requested:
            return self.rubric
        return f"{self.rubric}, sent {json.dumps(self.server.sent, sort_keys=True)}"

    def _require_a_grade(self, questions: Sequence[Messages]) -> None:
        """Try a sample of the questions first, to avoid paying for all of them if no grades come back."""
        sample = questions[:: max(1, len(questions) // _TRIAL_CALLS)][:_TRIAL_CALLS]
        for count in (_FIRST_CALLS, _TRIAL_CALLS):
            answers = self.server.answers(sample[:count])
            if any(grade_in(answer) is not None for answer in answers):
                return
            if all(map(_ends_while_thinking, answers)):
                break
        given = [answer for answer in answers if "refusal" not in answer]
        if not given:
            raise UserError(f"{self.server.url} refused every call: {answers[0]['refusal']}")
        cut = ", and was truncated" if given[0].get("truncated") else ""
        raise UserError(
            f"{self.server.model} gave no grade to any of the {len(answers)} replies that it was tried on. "
            f"One answer was {given[0]['text'][:200]!r}{cut}. An answer must start with 0, 1 or 2. A model "
            f"that thinks first needs hundreds of tokens, and metrics.llm_judge.max_tokens is "
            f"{self.requested['max_tokens']}. Raise it, or turn thinking off in metrics.llm_judge.extra_body."
        )

    def _questions(self, rows: Iterable[Prediction]) -> list[Messages]:
        return [messages(self.criterion, self._context(row), row.prediction) for row in rows]

    def _context(self, row: Prediction) -> Messages:
        """Return the latest turns, and every message with the chat role `system`, however early it came."""
        turns = [index for index, message in enumerate(row.messages) if message["role"] != "system"]
        dropped = set(turns[: -self.turns])
        return [message for index, message in enumerate(row.messages) if index not in dropped]


def _ends_while_thinking(answer: Answer) -> bool:
    """Return whether the answer was truncated during the model's thinking.

    A server either leaves the thinking out of the text, or starts the text with it.
    """
    text = answer["text"].strip()
    return answer.get("truncated", False) and (not text or text.startswith("<think>"))


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if "@" in url or "?" in url:  # the URL is saved with the run; the message must not quote it either
        raise UserError(
            "metrics.llm_judge.url must hold no password or query. Put the API key in OPENAI_API_KEY."
        )
    require(bool(is_address), "metrics.llm_judge.url", url, "an address such as http://localhost:8080/v1")
