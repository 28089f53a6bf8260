"""The models that a server offers, and the conversion of a request's messages and options to a query.

In OpenAI's protocol, a request names a model. Here that name selects one of a trained run's "systems", or
ways of replying, such as the model with kNN retrieval. A query is a context for a system to reply to.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from datamodules.corpora.custom.values import repaired
from datamodules.queries import Query
from retort.pipeline.systems.model import GeneratorSystem
from retort.run.system import uses_run_model
from retort.trained import TrainedRun
from retort_core.errors import UserError, require

MAX_REPLY_TOKENS = 1024
_GREEDY_BELOW = 1e-5  # dividing the logits by a lower temperature could overflow


class ServedModel:
    """One system of a run, ready to reply.

    Args:
        name: The name by which requests ask for this model.
        trained: The run, opened with that system.
        defaults: The `task`, `topic`, `act`, `emotion` and `persona` of a request that gives none.

    Attributes:
        generator_system: The system that decodes tokens, which a reranker or the like may wrap. It is None if
            there is no local language model, as with a baseline.
        takes_batches: Whether concurrent requests are batched. This is true only for systems built on the
            run's model, because the reply of a baseline such as `random` depends on the rest of its batch.
    """

    def __init__(self, name: str, trained: TrainedRun, defaults: Mapping[str, str | None]) -> None:
        self.name, self.trained, self.system, self.tasks = name, trained, trained.system, trained.tasks
        default_task = defaults.get("task") or ("en-en" if "en-en" in self.tasks else self.tasks[0])
        self.defaults = {**defaults, "task": default_task}
        generating = [layer for layer in self.system.layers() if isinstance(layer, GeneratorSystem)]
        self.generator_system = generating[-1] if generating else None
        self.takes_batches = uses_run_model(self.system.name)
        self._default_seeds = count()
        # A trial reply checks the defaults and opens any datastore, so errors come before the server starts.
        greeting = self.query([{"role": "user", "content": "Hello"}], seed=0, max_tokens=2)
        if self.generator_system:
            self.generator_system.reply([greeting])

    @property
    def max_reply_tokens(self) -> int:
        """The highest `max_tokens` that a request may ask for. The model's context window may lower it."""
        limit = max(MAX_REPLY_TOKENS, self.system.decode_settings().max_tokens or 0)
        if (system := self.generator_system) is None:
            return limit
        return int(min(limit, system.model.shape.room_for_reply(system.data)))

    def query(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        seed: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        explain: bool = False,
        **choices: str | None,
    ) -> Query:
        """Return the query for a request. An option that is None keeps the run's setting.

        Args:
            messages: The conversation, as dicts of `role` and `content`.
            seed: The seed for sampling, stored as `Query.number`. By default, it counts up with each query.
            max_tokens: The maximum number of tokens in the reply.
            temperature: The sampling temperature. 0 turns sampling off.
            top_p: The threshold of nucleus sampling.
            top_k: The number of most likely tokens to sample from.
            explain: Whether the reply should come with its evidence, such as each token's kNN neighbours.
            choices: `task`, `topic`, `act` and `emotion`.
        """
        options: dict[str, Any] = self.defaults | {key: name for key, name in choices.items() if name}
        roles, texts = _turns(messages)
        # A leading system message becomes the persona. If it is the only turn, it stays in the context, as in
        # training.
        if roles[0] == "system" and len(roles) > 1:
            roles, options["persona"] = roles[1:], texts.pop(0)
        (query,) = self.trained.queries([texts], **options)
        decoding = _sampling_settings(temperature, top_p, top_k) | self._length_settings(max_tokens)
        number = next(self._default_seeds) if seed is None else seed % 2**63
        return replace(query, roles=roles, decoding=decoding, number=number, explain=explain)

    def _length_settings(self, max_tokens: int | None) -> dict[str, Any]:
        if max_tokens is None:
            return {}
        limit = self.max_reply_tokens
        require(max_tokens <= limit, "max_tokens", max_tokens, f"at most {limit}")
        min_tokens = min(self.system.decode_settings().min_tokens, max_tokens)
        return {"max_tokens": max_tokens, "min_tokens": min_tokens}


def _turns(messages: Sequence[Mapping[str, str]]) -> tuple[tuple[str, ...], list[str]]:
    """Return the role and the text of each turn.

    As when a file of dialogues is read, empty messages are dropped, and one role's consecutive messages are
    joined.
    """
    cleaned = [(message["role"], repaired(message["content"]).strip()) for message in messages]
    roles, texts = [], []
    for role, turn in groupby(((role, text) for role, text in cleaned if text), key=itemgetter(0)):
        roles.append(role)
        texts.append(" ".join(text for _, text in turn))
    if not texts:
        raise UserError("messages must hold at least one message with text.")
    return tuple(roles), texts


def _sampling_settings(temperature: float | None, top_p: float | None, top_k: int | None) -> dict[str, Any]:
    """Return the `decode` settings that a request's sampling options change."""
    settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    if temperature is not None and temperature < _GREEDY_BELOW:
        return dict.fromkeys(settings, None)
    given = {key: value for key, value in settings.items() if value is not None}
    return given | {"beams": 1} if given else {}


def name_models(arguments: Sequence[str]) -> dict[str, tuple[str, str | None]]:
    """Name a model for each `RUN` or `RUN:SYSTEM` argument, and return `{name: (run, system)}`.

    A model is named after its run's folder, followed by any `:SYSTEM`. If two runs' folders have the same
    name, the names include as many parent folders as are needed to tell them apart.
    """
    choices = list(map(_run_and_system, arguments))
    paths = {run: Path(os.path.abspath(Path(run).expanduser())).parts for run, _ in choices}  # noqa: PTH100
    depth = 1
    while len({parts[-depth:] for parts in paths.values()}) < len(set(paths.values())):
        depth += 1
    models = {}
    for run, system in choices:
        name = "/".join(paths[run][-depth:]) + (f":{system}" if system else "")
        if name in models:
            raise UserError(f"{name} is named twice. To serve another system of a run, write RUN:SYSTEM.")
        models[name] = run, system
    return models


def _run_and_system(argument: str) -> tuple[str, str | None]:
    with_system = re.fullmatch(r"(.+):([\w+-]+)", argument)
    if with_system is None or Path(argument).expanduser().is_dir():
        return argument, None
    return with_system[1], with_system[2]
