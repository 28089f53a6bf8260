"""Why kNN-Chat said what it said: each token's probabilities, and the training dialogues behind them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from datamodules.batch import Padded
from datamodules.datamodule import DialogueData
from datamodules.dialogue import Dialogue
from datamodules.tokens.encoding import EncodedSplit
from lightning_modules.inference.system import System
from lightning_modules.knn_chat import KnnChat

_ORIGINS_PER_TOKEN = 3
_EXAMPLES_PER_TASK = 3


@dataclass(frozen=True)
class Origin:
    """A training response whose stored tokens were among the neighbours, and agreed with the reply."""

    dialogue: int  # counted from 0, as is the turn
    turn: int
    context: str  # the utterance that it answers
    response: str
    share: float  # of the kNN distribution


@dataclass(frozen=True)
class TokenEvidence:
    text: str
    model: float
    knn: float
    mixed: float
    origins: list[Origin]


@dataclass(frozen=True)
class Explanation:
    task: str
    context: list[str]
    reply: str
    tokens: list[TokenEvidence]  # the last is the end of the reply, unless it ran out of tokens


@torch.no_grad()
def explain(
    system: System,
    split: EncodedSplit,
    row: int,
    training: Sequence[Dialogue],
    tasks: list[str],
    draw: int = 0,
) -> Explanation:
    """Reply to one example, then look up the reply's own tokens. `tasks` are the run's, in its order.

    When sampling, each `draw` gives another reply.
    """
    chat, tokenizer = system.generator, system.tokenizer
    assert isinstance(chat, KnnChat)
    batch = move_data_to_device(split.batch(np.array([row])), system.device)
    batch.answered = draw
    (ids,) = system.reply_ids(batch, split.examples)
    ended = [*ids, tokenizer.layout.eos][: system.decode.max_tokens]
    target = move_data_to_device(Padded.of([np.array(ended)], tokenizer.layout.pad), system.device)
    with system.seeded_for(batch):
        states = chat.backbone.token_states(replace(batch.forward, target=target), chat.key_layer)
    model = chat.backbone.logits(states.final).softmax(dim=1).gather(1, states.tokens[:, None])
    retriever = chat.retriever(batch)
    neighbours = retriever.search(states.keys, retriever.weighing.k)
    masses, model_share = retriever.weighing(neighbours)
    agreeing = masses * (neighbours.tokens == states.tokens[:, None])
    shares = (agreeing / masses.sum(dim=1, keepdim=True)).nan_to_num(0.0)
    mixed = agreeing.sum(dim=1, keepdim=True) + model_share * model

    def origins(position: int) -> list[Origin]:
        totals: dict[tuple[int, ...], float] = defaultdict(float)
        for entry, share in zip(
            neighbours.entries[position].tolist(), shares[position].tolist(), strict=True
        ):
            if share > 0:
                totals[tuple(retriever.store.origins[entry, :3].tolist())] += share
        found = []
        for (task, dialogue, turn), share in sorted(totals.items(), key=lambda item: -item[1]):
            past, future = (training[dialogue].utterances[language] for language in tasks[task].split("-"))
            found.append(Origin(dialogue, turn, past[turn - 1], future[turn], share))
        return found[:_ORIGINS_PER_TOKEN]

    tokens = [
        TokenEvidence(text, float(model[at]), float(shares[at].sum()), float(mixed[at]), origins(at))
        for at, text in enumerate(map(tokenizer.shown, ended))
    ]
    examples = split.examples
    return Explanation(
        str(examples.task_of(row)), list(examples.past(row)), tokenizer.decode([ids])[0], tokens
    )


def explain_test_sample(system: System, data: DialogueData) -> list[Explanation]:
    rows, training = data.divided.sample("test", _EXAMPLES_PER_TASK), data.corpus.splits["train"]
    return [explain(system, data.encoded("test"), row, training, data.settings.tasks) for row in rows]
