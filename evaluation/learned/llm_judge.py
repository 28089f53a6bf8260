"""`llm_judge`: a language model's grade for a reply, from 0 to 2, under one of the papers' criteria."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from evaluation.learned.chat_server import ChatServer, Messages
from evaluation.learned.rubric import RUBRICS, grade_in, messages
from evaluation.metric import Metric, Replies
from evaluation.predictions import Prediction
from retort_core.errors import UserError, require, require_choice
from retort_core.files import text_hash


@dataclass
class LlmJudgeOptions:
    url: str | None = None
    model: str | None = None
    criterion: str = "appropriateness"
    context_turns: int = 20
    max_tokens: int = 8
    concurrency: int = 8
    timeout: float = 60  # seconds
    retries: int = 5


class LlmJudge(Metric):
    costly = True

    def __init__(self, options: LlmJudgeOptions) -> None:
        if not options.url or not options.model:
            raise UserError(
                "Set metrics.llm_judge.url to a server, such as http://localhost:8080/v1, and "
                "metrics.llm_judge.model to a model of it. The contexts and replies will be sent there."
            )
        _check_url(options.url)
        require_choice("metrics.llm_judge.criterion", options.criterion, RUBRICS)
        for name in ("context_turns", "max_tokens", "concurrency", "timeout"):
            value = getattr(options, name)
            require(value > 0, f"metrics.llm_judge.{name}", value, "above 0")
        require(options.retries >= 0, "metrics.llm_judge.retries", options.retries, "0 or more")
        self.criterion, self.turns = RUBRICS[options.criterion], options.context_turns
        self.title = f"LLM-{options.criterion}"
        asked = [messages(self.criterion, [], ""), self.turns, options.max_tokens]
        self.identity = f"{options.model}, rubric {text_hash(json.dumps(asked))[:12]}"
        self.server = ChatServer(
            options.url,
            options.model,
            options.max_tokens,
            options.concurrency,
            options.timeout,
            options.retries,
        )

    def prepare(self, rows: Sequence[Prediction]) -> None:
        self.server.ask(self._questions(rows))

    def values(self, replies: Replies) -> list[float | None]:
        answers = self.server.answers(self._questions(replies))
        return [None if answer is None else grade_in(answer) for answer in answers]

    def _questions(self, rows: Iterable[Prediction]) -> list[Messages]:
        return [messages(self.criterion, row.context[-self.turns :], row.prediction) for row in rows]


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if "@" in url or "?" in url:  # it is saved with the run, so the message must not quote it either
        raise UserError("metrics.llm_judge.url must hold no password or query. Put a key in OPENAI_API_KEY.")
    require(bool(is_address), "metrics.llm_judge.url", url, "an address such as http://localhost:8080/v1")
