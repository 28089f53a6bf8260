"""From a system's replies to its predictions, and from those to the content of metrics.json."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from datamodules.audit.audited import HELD_OUT, AuditedCorpus
from datamodules.divided import DividedCorpus
from datamodules.queries import Query
from evaluation.metric import Metric
from evaluation.predictions import KEYS, Prediction
from evaluation.protocols import signature
from evaluation.scores.catalogue import METRICS
from evaluation.scores.subsets import describe_references, score_predictions
from evaluation.scores.tokenizer_artifacts import count_with_unknown_words
from evaluation.training_text import TrainingText
from retort.config.values import Values
from retort.run.extra_metrics import recorded_metrics
from retort.run.folder import SCORES_FORMAT
from retort.run.reference_tokens import with_reference_tokens
from retort.run.system import System
from retort_core.errors import UserError
from retort_core.files import text_hash

if TYPE_CHECKING:
    from retort.run.run import Run

# Applies a function to each batch, wherever it likes, and gives the results in order.
MapBatches = Callable[[Callable[[list[Query]], list[Any]], list[list[Query]]], Any]


def describe_data(corpus: AuditedCorpus, turns: str) -> Values:
    """For run.json. `contents` has a hash of each part that a stage may read, as `data.turns` cuts it."""
    train = [dialogue for dialogue in corpus.splits["train"] if not dialogue.added]
    added = len(corpus.splits["train"]) - len(train)
    # Under another corpus's test split, the run's own dialogues keep their way of being cut.
    splits = corpus.splits | ({"trained": train} if added else {})
    plain = {
        name: [replace(one, turns=None) if one.turns else one for one in splits[name]] for name in splits
    }
    hashes = replace(corpus, splits=plain).hashes if added or train[0].turns else corpus.hashes
    parts: Values = {name: [hashes[name], splits[name][0].turns or turns] for name in splits}
    for name, dialogues in splits.items():  # a chat template writes them into the prompt
        parts[name] += [list(filter(None, (one.roles for one in dialogues)))]
    parts |= {name: [*parts[name], corpus.leaked[name], corpus.paraphrases[name]] for name in HELD_OUT}
    parts |= {"references": corpus.references, "earlier": hashes.get("earlier")}
    parts.setdefault("trained", parts["train"])
    return {
        "hashes": corpus.hashes,
        "contents": {name: text_hash(json.dumps(part, sort_keys=True)) for name, part in parts.items()},
        "audit": corpus.audit_revision,
        "dialogues": {split: len(dialogues) for split, dialogues in corpus.splits.items()},
        "added_dialogues": added,
        "notes": corpus.notes,
    }


def answered(
    system: System,
    queries: Sequence[Query],
    step: Callable[[list[Query]], list[Any]],
    map_batches: MapBatches = map,
    n: int = 1,
) -> list[Any]:
    """`step`'s result for each query, from the batches in which the system wants them."""
    batches = []
    for task in dict.fromkeys(query.task for query in queries):
        places = [place for place, query in enumerate(queries) if query.task == task]
        batches += [
            [places[at] for at in batch] for batch in system.batches([queries[at] for at in places], n)
        ]
    results = map_batches(step, [[queries[place] for place in batch] for batch in batches])
    found = {
        place: one
        for batch, each in zip(batches, results, strict=True)
        for place, one in zip(batch, each, strict=True)
    }
    return [found[place] for place in range(len(queries))]


def replies_of(system: System, map_batches: MapBatches = map) -> list[Prediction]:
    """To the test examples."""
    run = system.run
    replies = answered(system, run.queries("test"), system.reply, map_batches)
    try:
        json.dumps([dict(reply.evidence) for reply in replies], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"The evidence of {system.name} must be what JSON can hold: {error}.") from error
    if taken := {key for reply in replies for key in reply.evidence}.intersection(KEYS):
        raise UserError(
            f"The evidence of {system.name} has the key {min(taken)}, which every prediction has."
        )
    return [
        Prediction(**example, prediction=reply.text, evidence=dict(reply.evidence))
        for example, reply in zip(run.divided.described("test"), replies, strict=True)
    ]


def annotated(predictions: list[Prediction], divided: DividedCorpus) -> list[Prediction]:
    """Update the predictions with the corpus's current leak flags, references, roles and groups."""
    keys = ("leaked", "novel", "other_references", "messages", "group")
    examples = {(example["task"], example["id"]): example for example in divided.described("test")}
    if missing := [row for row in predictions if (row.task, row.id) not in examples]:
        raise UserError(
            f"The run is damaged: a reply is to {missing[0].id} of {missing[0].task}, which is no example."
        )
    return [replace(row, **{key: examples[row.task, row.id][key] for key in keys}) for row in predictions]


def scored(
    run: "Run", systems: Mapping[str, list[Prediction]], earlier: Values, code: Mapping[str, Metric]
) -> Values:
    """`earlier` is what metrics.json had, and describes the extra metrics. `code` has those just measured.

    A score that cannot be worked out again, for want of code or corpus, stays if its examples have.
    """
    earlier = with_reference_tokens(run, earlier, next(iter(systems.values())))
    training = TrainingText(run.divided.training_text()) if run.folder.corpus.is_file() else None
    content = {"format": SCORES_FORMAT, **earlier, "systems": {}}
    for system, predictions in systems.items():
        metrics = METRICS | recorded_metrics(run.folder, system, earlier, code)
        content["systems"][system] = tasks = score_predictions(predictions, training, metrics)
        for task, subsets in tasks.items():
            for subset, scores in subsets.items():
                stored = earlier.get("systems", {}).get(system, {}).get(task, {}).get(subset, {})
                if stored.get("n") == scores["n"]:
                    scores |= {name: stored[name] for name in stored if name not in (*scores, *code)}
    unknown = {
        system: count
        for system, rows in systems.items()
        if (count := count_with_unknown_words(row.prediction for row in rows))
    }
    content.pop("unknown_words", None)
    if unknown:
        content["unknown_words"] = unknown
    most = max(len(row.references) for row in predictions)
    return content | {"signature": signature(references=most), "references": describe_references(predictions)}
