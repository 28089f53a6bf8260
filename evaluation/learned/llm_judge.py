"""`llm_judge`: an LLM's grade for a reply, from 0 to 2, under a criterion of XDailyDialog or HDLD.

The same LLM gives a whole conversation its `chat_llm_judge`.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from evaluation.conversations.conversation import Conversation
from evaluation.conversations.metric import ConversationMetric, Conversations, TurnValues
from evaluation.learned.chat_cache import Messages, Question
from evaluation.learned.chat_server import ChatClient, check_server_options, is_unfinished_thought
from evaluation.learned.rubric import RUBRICS, conversation_messages, grade_in, messages
from evaluation.metric import Replies
from evaluation.predictions import Prediction
from retort_core.errors import UserError, require, require_choice
from retort_core.files import cache_folder, text_hash
from retort_core.text import letter_tokens

_FIRST_CALLS = 3  # stop if the judge uses up `max_tokens` on thinking in each of its first calls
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


class LlmJudge(ConversationMetric):
    costly = True
    value_range = (0, 2)

    def __init__(self, options: LlmJudgeOptions) -> None:
        if not options.url or not options.model:
            raise UserError(
                "Set metrics.llm_judge.url to a server, such as http://localhost:8080/v1, and "
                "metrics.llm_judge.model to a model on that server. The contexts and replies will be sent "
                "there."
            )
        check_server_options(options, "metrics.llm_judge")
        require_choice("metrics.llm_judge.criterion", options.criterion, RUBRICS)
        for name in ("context_turns", "max_tokens"):
            value = getattr(options, name)
            require(value > 0, f"metrics.llm_judge.{name}", value, "above 0")
        self.criterion, self.turns = RUBRICS[options.criterion], options.context_turns
        self.title = f"LLM-{options.criterion}"
        prompt_spec = [messages(self.criterion, [], ""), self.turns, options.max_tokens]
        self._base_identity = f"{options.model}, rubric {text_hash(json.dumps(prompt_spec))[:12]}"
        self.requested = {
            "logprobs": True,
            "top_logprobs": 10,
            "temperature": 0,
            "max_tokens": options.max_tokens,
        }
        self.server = ChatClient(options, options.model, self.requested, cache_folder() / "llm_judge")
        self.identity, self.has_graded = self.identity_as_sent(self._base_identity), False

    def for_conversations(self) -> "ConversationJudge":
        return ConversationJudge(self)

    def prepare(self, rows: Sequence[Prediction]) -> None:
        self._ask(self._questions(rows))

    def prepare_with_conversations(
        self, rows: Sequence[Prediction], conversations: Sequence[Conversation]
    ) -> None:
        self._ask([*self._questions(rows), *_conversation_questions(conversations).values()])

    def values(self, replies: Replies) -> list[float | None]:
        return self.grades(self._questions(replies))

    def grades(self, questions: Sequence[Question]) -> list[float | None]:
        self._ask(questions)
        return list(map(grade_in, self.server.answers(questions)))

    def _ask(self, questions: Sequence[Question]) -> None:
        self.server.announce(questions)
        if questions and not self.has_graded:
            self._require_a_grade(questions)
            self.has_graded = True
        self.server.ask(questions)
        self.identity = self.identity_as_sent(self._base_identity)  # the server may have refused a setting

    def identity_as_sent(self, model_and_prompt: str) -> str:
        """Describe the judge's model, prompt and settings. Runs are compared only if these texts match."""
        if self.server.sent == self.requested:
            return model_and_prompt
        return f"{model_and_prompt}, sent {json.dumps(self.server.sent, sort_keys=True)}"

    def _require_a_grade(self, questions: Sequence[Question]) -> None:
        """Try a sample of the questions first, to avoid paying for all of them if no grades come back."""
        sample = questions[:: max(1, len(questions) // _TRIAL_CALLS)][:_TRIAL_CALLS]
        for count in (_FIRST_CALLS, _TRIAL_CALLS):
            answers = self.server.answers(sample[:count])
            if any(grade_in(answer) is not None for answer in answers):
                return
            if all(map(is_unfinished_thought, answers)):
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

    def _questions(self, rows: Iterable[Prediction]) -> list[Question]:
        return [Question(messages(self.criterion, self._context(row), row.prediction)) for row in rows]

    def _context(self, row: Prediction) -> Messages:
        """Return the latest turns, and every message with the chat role `system`, however early it came."""
        turns = [index for index, message in enumerate(row.messages) if message["role"] != "system"]
        dropped = set(turns[: -self.turns])
        return [message for index, message in enumerate(row.messages) if index not in dropped]


class ConversationJudge(ConversationMetric):
    """An `LlmJudge`'s grade for a whole conversation, from one call."""

    title, value_range = "Chat-LLM", (0, 2)

    def __init__(self, judge: LlmJudge) -> None:
        prompt_spec = [conversation_messages(Conversation("", "", [])), judge.requested["max_tokens"]]
        self._base_identity = f"{judge.server.model}, rubric {text_hash(json.dumps(prompt_spec))[:12]}"
        self.judge, self.identity = judge, judge.identity_as_sent(self._base_identity)

    def conversation_values(
        self, conversations: Conversations, turn_values: TurnValues | None
    ) -> list[float | None]:
        """Grade each conversation. If the system said nothing at all, it gets 0 and the LLM is not asked."""
        questions = _conversation_questions(conversations)
        grades = dict(zip(questions, self.judge.grades(list(questions.values())), strict=True))
        self.identity = self.judge.identity_as_sent(self._base_identity)
        return [grades.get(position, 0.0) for position in range(len(conversations))]


def _conversation_questions(conversations: Sequence[Conversation]) -> dict[int, Question]:
    """Return the question for each conversation in which the system said anything, by position."""
    return {
        position: Question(conversation_messages(conversation))
        for position, conversation in enumerate(conversations)
        if any(map(letter_tokens, conversation.replies))
    }
