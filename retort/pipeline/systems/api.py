"""`model=api`: a model on a server with an OpenAI-compatible chat API, in place of a trained model.

Such a model can also be the partner in a run's conversations.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from conf.schema import ApiOptions, PartnerSettings
from datamodules.queries import Query
from datamodules.settings import Task
from datamodules.tokens.chat_template import Message, alternating
from evaluation.learned.chat_cache import Answer, Messages, Question, Settings
from evaluation.learned.chat_server import (
    VARYING_SEED,
    ChatClient,
    check_server_options,
    is_unfinished_thought,
    text_after_thought,
)
from lightning_modules.inference.reranker import Candidate
from lightning_modules.settings import DecodeSettings
from retort.pipeline.stages.api_caveats import ApiCaveats
from retort.run.stage import Stage
from retort.run.system import System
from retort_core.errors import UserError, require
from retort_core.files import cache_folder, text_hash

log = logging.getLogger(__name__)

_TRIAL_CALLS = 3  # calls that are made first, to find a mistake in the settings before the rest are paid for
# With `fallback_reply`, some refusals are expected, so more trial calls must fail before the run stops.
_TRIAL_CALLS_WITH_FALLBACK = 20
_LANGUAGE_NAMES = {"en": "English", "zh": "Chinese", "de": "German", "it": "Italian"}
# The chat protocol has no field for these `decode` settings.
_LOCAL_DECODE_KEYS = ("beams", "length_penalty", "min_tokens", "no_repeat_ngram", "repetition_penalty")


class ApiModel(System):
    """A system that makes one call to a server for each candidate reply."""

    section = "model"  # the config section that holds `options`
    limit_key = "decode.max_tokens"  # the setting that limits a reply's length
    splits = ()
    settings = (
        *("seed", "decode", "model.name", "model._target_", "model.revision"),
        *(f"model.{option.name}" for option in fields(ApiOptions)),
    )

    def __init__(self, options: ApiOptions) -> None:
        self.options = options

    def check(self) -> None:
        options, section = self.options, self.section
        # A run may come from a stranger, and `require_chosen_servers` checks no URL under `systems`.
        if self.name != section:
            raise UserError(f"systems.{self.name} cannot call a server. Use model=api in a separate run.")
        if not options.url or not options.id:
            raise UserError(
                "Set model.url to a server, such as http://localhost:8080/v1, and model.id to a model on "
                "that server. The contexts and any exemplars will be sent there."
            )
        check_server_options(options, section)
        turns = options.context_turns
        require(turns is None or turns > 0, f"{section}.context_turns", turns, "at least 1")
        if self.run.uses_api and self.run.config.exemplars.train:
            raise UserError("model=api trains nothing. Set exemplars.train=false.")
        _require_sendable(self.decode_settings())

    @property
    def revision(self) -> str | None:
        """A name that gives new weights a separate cache, even if their URL and id are unchanged."""
        return self.run.config.model.revision

    def later_stages(self) -> list[Stage]:
        return [ApiCaveats()]

    def load(self) -> None:
        self._clients: dict[str, ChatClient] = {}  # by the JSON text of the request's settings

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        decode = replace(self.decode_settings(), **queries[0].decoding)
        settings = _request_settings(decode, n)
        client, run_seed = (
            self._client(settings),
            self.run.config.seed if decode.seed is None else decode.seed,
        )
        # Greedy calls have no seed, so runs with different seeds share their cached answers.
        questions = [
            Question(
                self._messages(query), _call_seed(run_seed, query, sample) if "seed" in settings else None
            )
            for query in queries
            for sample in range(n)
        ]
        if len(queries) > 1:  # in an interactive chat, these log lines would interrupt every turn
            self._log_calls(client, questions)
        trials = _TRIAL_CALLS_WITH_FALLBACK if self.options.fallback_reply else _TRIAL_CALLS
        if len(questions) > _TRIAL_CALLS:
            self._make_trial_calls(client, questions[:: max(1, len(questions) // trials)][:trials])
        answers = client.answers(questions)
        answers_by_query = [answers[start : start + n] for start in range(0, len(answers), n)]
        self._require_all_replies(queries, answers_by_query)
        return [self._as_candidates(query_answers, client) for query_answers in answers_by_query]

    def _client(self, settings: Settings) -> ChatClient:
        if (key := json.dumps(settings)) not in self._clients:
            cache = cache_folder() / "api" / text_hash(str(self.revision))[:12]
            self._clients[key] = ChatClient(self.options, str(self.options.id), settings, cache)
        return self._clients[key]

    def _messages(self, query: Query) -> Messages:
        """Return one system message with the instruction and any grounding, followed by the turns."""
        options, language = self.options, Task.parse(query.task).response
        turns = [Message(**message) for message in query.messages]
        prompts = []
        if options.instruction:
            prompts.append(options.instruction.replace("{language}", _LANGUAGE_NAMES.get(language, language)))
        if turns[0].role == "system":
            prompts.append(turns.pop(0).content)
        if options.context_turns:
            turns = turns[-options.context_turns :]
        # The protocol accepts a tool's message only after a tool call with an id, which a corpus lacks.
        chat = [Message("user" if role == "tool" else role, content) for role, content in turns]
        if prompts:
            chat.insert(0, Message("system", "\n\n".join(prompts)))
        return [message._asdict() for message in (alternating(chat) if options.alternate_roles else chat)]

    def _log_calls(self, client: ChatClient, questions: Sequence[Question]) -> None:
        calls = client.announce(questions)
        if cached := len(set(map(json.dumps, questions))) - calls:
            log.info(
                "Reusing %s cached answers of %s. If its weights have changed, set a new %s.revision.",
                f"{cached:,}",
                client.model,
                self.section,
            )

    def _make_trial_calls(self, client: ChatClient, questions: Sequence[Question]) -> None:
        """Raise a UserError if no question gets a reply, since the scores would say nothing of the model."""
        answers = client.answers(questions)
        if not any(map(_is_reply, answers)):
            raise UserError(f"{client.model} at {client.url} gave no reply. {self._failure_text(answers[0])}")

    def _require_all_replies(
        self, queries: Sequence[Query], answers_by_query: Sequence[list[Answer]]
    ) -> None:
        failures = [
            (query, answers[0])
            for query, answers in zip(queries, answers_by_query, strict=True)
            if not any(map(_is_reply, answers))
        ]
        if failures and not self.options.fallback_reply:
            query, answer = failures[0]
            example = query.id or f"the one that ends with {' '.join(query.context)[-40:]!r}"
            raise UserError(
                f"{self.options.id} gave no reply to {len(failures):,} of {len(queries):,} contexts, such as "
                f"{example}. {self._failure_text(answer)} To use a fixed text in place of those replies, set "
                f"{self.section}.fallback_reply. The other answers are cached."
            )

    def _failure_text(self, answer: Answer) -> str:
        """Say why an answer holds no reply, and which settings may help."""
        if "refusal" in answer:
            return (
                f"The server said: {answer['refusal']}. For a context that is too long, set "
                f"{self.section}.context_turns. For roles that the server rejects, set "
                f"{self.section}.alternate_roles=true."
            )
        return (
            f"It reached {self.limit_key} before it wrote any reply, as a model that thinks first does. "
            f"Raise that limit, or turn thinking off in {self.section}.extra_body."
        )

    def _as_candidates(self, answers: Sequence[Answer], client: ChatClient) -> list[Candidate]:
        """Return one query's candidates, the most likely first.

        A candidate's `evidence` records any truncation, unused settings or fallback, for `ApiCaveats`.
        """
        candidates = []
        for answer in filter(_is_reply, answers):
            evidence: dict[str, Any] = {"cut": True} if answer.get("truncated") else {}
            if unused := _unused_settings(client, answer):
                evidence["unused_settings"] = unused
            candidates.append(
                Candidate(text_after_thought(answer), answer.get("log_probability", 0), evidence)
            )
        if not candidates:
            return [Candidate(str(self.options.fallback_reply), evidence={"fallback": True})]
        return sorted(candidates, key=lambda candidate: -candidate.log_probability)


class ApiPartner(ApiModel):
    """A served model as a partner. It ignores the run's `decode` and `seed`, to be the same for every run."""

    section = "conversations.partner"
    limit_key = f"{section}.max_tokens"
    options: PartnerSettings

    @property
    def revision(self) -> str | None:
        return self.options.revision

    def decode_settings(self) -> DecodeSettings:
        return DecodeSettings(max_tokens=self.options.max_tokens)


def _require_sendable(decode: DecodeSettings) -> None:
    for key in _LOCAL_DECODE_KEYS:
        default, value = getattr(DecodeSettings(), key), getattr(decode, key)
        require(value == default, f"decode.{key}", value, f"{default} with model=api, which cannot send it")


def _request_settings(decode: DecodeSettings, n: int) -> Settings:
    """Translate the `decode` settings into a request's fields, for `n` candidates per context."""
    _require_sendable(decode)
    settings: Settings = {"temperature": 0, "max_tokens": decode.reply_limit()}
    if decode.samples or n > 1:  # a server has no beam search, so several candidates must be samples
        sampling = {"temperature": decode.temperature or 1, "top_p": decode.top_p, "top_k": decode.top_k}
        settings |= {name: value for name, value in sampling.items() if value is not None}
        settings["seed"] = VARYING_SEED
    if n > 1:  # a reranker may use the candidates' probabilities
        settings["logprobs"] = True
    return settings


def _call_seed(run_seed: int, query: Query, sample: int) -> int:
    """Return a seed that differs between a query's samples, and between runs with different seeds.

    With the run seed 0, the first sample's seed is the query's number. If the server is `retort serve`, it
    then draws the same sample that the served run drew for that test example.
    """
    return (query.number + 1_000_003 * sample + 100_000_007 * run_seed) % 2**31


def _is_reply(answer: Answer) -> bool:
    return "refusal" not in answer and not is_unfinished_thought(answer)


def _unused_settings(client: ChatClient, answer: Answer) -> list[str]:
    """Return the requested fields that the server refused, or that evidently had no effect."""
    # A refused `max_tokens` is sent again as `max_completion_tokens`, so the limit still holds.
    unused = client.cache.requested.keys() - client.sent.keys() - {"max_tokens"}
    if "logprobs" in client.sent and answer["text"] and "log_probability" not in answer:
        unused.add("logprobs")
    return sorted(unused)
