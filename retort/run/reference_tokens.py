"""How a run's tokenizer cuts the test references, which decides whose likelihoods can be compared."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evaluation.counts import count_with_unknown_words
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.protocols import signature
from evaluation.scores.catalogue import METRICS
from evaluation.scores.subsets import describe_references, score_predictions
from evaluation.training_text import TrainingText
from retort.config.values import Values
from retort.run.extra_metrics import recorded_metrics, reference_losses
from retort.run.folder import SCORES_FORMAT
from retort_core.files import text_hash

if TYPE_CHECKING:
    from retort.run.run import Run


def with_reference_tokens(run: "Run", content: Values, examples: Sequence[Prediction]) -> Values:
    """Add to metrics.json's content, by task, a hash of the scored tokens and whether they lose any text."""
    losses = reference_losses(run.folder, "model", content)
    if not losses or not run.folder.tokenizer.is_dir():
        return content
    tokenizer, described = run.tokenizer, {}
    for task, counts in losses.items():
        rows = (row for row in examples if row.task == task)
        texts = [row.reference for row, (_, tokens) in zip(rows, counts, strict=False) if tokens]
        encoded = tokenizer.encode(texts)
        expected = map(_normalised, map(tokenizer.prepared, texts))
        described[task] = {
            "pieces": short_hash([tokenizer.piece(token) for token in ids] for ids in encoded),
            "lossless": list(expected) == list(map(_normalised, tokenizer.decode(encoded))),
        }
    return content | {"reference_tokens": described}


def token_hashes(counts: Sequence[int], pieces: str | None) -> dict[str, str | None]:
    """Identify what a run's likelihood covers in one task. `counts` has each reference's number of tokens."""
    if not counts:
        return {}
    return {"tokens": short_hash(counts), "pieces": pieces, "scored": short_hash(map(bool, counts))}


def incomparable_likelihoods(runs: Sequence[Values]) -> dict[str, str]:
    """Return the reason for each likelihood metric that runs with these `token_hashes` cannot share."""

    def differ(key: str) -> bool:
        return len({run.get(key) for run in runs} - {None}) > 1

    reasons = {}
    if differ("tokens") or differ("pieces"):
        reasons["perplexity"] = "Perplexity is left out, since the models predict different tokens."
    if differ("scored"):
        reasons["bits_per_byte"] = (
            "Bits/byte is left out, since the models have room for different references."
        )
    return reasons


def short_hash(parts: Iterable[Any]) -> str:
    return text_hash(json.dumps(list(parts)))[:16]


def _normalised(text: str) -> list[str]:
    """Ignore what SentencePiece normalises: the kind of white space, and Unicode's compatibility forms."""
    return unicodedata.normalize("NFKC", text).split()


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
