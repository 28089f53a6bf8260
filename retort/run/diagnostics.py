"""The scores that built-in stages publish: perplexity, context use, truncation and index recall.

To publish a score is to add it to metrics.json and to the score records that tables are computed from.
These functions read only stored results, so they also work for runs that predate `Stage.publish`.
"""

import unicodedata
from collections.abc import Iterable

from datamodules.settings import SPLIT_TITLES
from evaluation.metric import Replies
from evaluation.predictions import Prediction
from evaluation.scores.context_use import SUBSTANTIAL_RATIO
from evaluation.scores.perplexity import likelihood_statistics
from evaluation.scores.subsets import by_task
from evaluation.statistics.per_dialogue import statistic_to_json
from evaluation.statistics.significance import FEWEST_DIALOGUES
from retort.config.values import Values
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.score_record import short_hash
from retort.run.system import uses_run_model
from retort_core.errors import UserError
from retort_core.files import read_json

GOOD_RECALL = 0.9  # a kNN index that finds a smaller share of the true nearest keys gets a warning


def publish_likelihoods(
    run: Run, scores: Scores, scorer: str, systems: Iterable[str], tokens: Values | None = None
) -> None:
    """Publish the perplexity and bits per byte that `scorer` measured, for each of `systems`.

    `scorer` names the system that computed the losses. A reranked system reports those of the system that it
    reranks. `tokens` holds any stored results of `_describe_tokens`, by task, which are then reused.
    """
    stage_scores, losses = scores.stage_scores, run.result(f"perplexity {scorer}")
    stage_scores.summary["perplexity_of"] = dict.fromkeys(systems, scorer)
    for task, examples in by_task(scores.predictions[scorer]).items():
        if task not in losses:
            continue
        if len(losses[task]) != len(examples):
            raise UserError(f"The run is damaged: it lacks a perplexity for each {task} example.")
        counts = [count for _, count in losses[task]]
        described = (tokens or {}).get(task) or _describe_tokens(run, examples, counts)
        if described:
            stage_scores.summary.setdefault("reference_tokens", {})[task] = described
        statistics = likelihood_statistics(Replies(examples), losses[task], described.get("lossless", False))
        for system in stage_scores.summary["perplexity_of"]:
            about = stage_scores.about(system, task)
            about.statistics |= {name: statistic_to_json(statistic) for name, statistic in statistics.items()}
            # These hashes show whether two runs scored the same tokens, so that perplexity is comparable.
            about.diagnostics["reference_tokens"] = {
                "tokens": short_hash(counts),
                "pieces": described.get("pieces"),
                "scored": short_hash(map(bool, counts)),
            }
    if unscored := sum(not count for rows in losses.values() for _, count in rows):
        stage_scores.notes.append(
            f"Perplexity leaves out {unscored:,} of the references, because they are too long for the model."
        )


def _describe_tokens(run: Run, examples: list[Prediction], counts: list[int]) -> Values:
    """Return a hash of the scored references' tokens, and whether the tokenizer keeps all of their text."""
    if not run.folder.tokenizer.is_dir():  # a copy of a run may lack it
        return {}
    tokenizer = run.tokenizer
    texts = [row.reference for row, count in zip(examples, counts, strict=True) if count]
    encoded = tokenizer.encode(texts)
    expected = map(_normalised, map(tokenizer.prepared, texts))
    return {
        "pieces": short_hash([tokenizer.piece(token) for token in ids] for ids in encoded),
        "lossless": list(expected) == list(map(_normalised, tokenizer.decode(encoded))),
    }


def _normalised(text: str) -> list[str]:
    """Split a text into words, ignoring the white space and Unicode forms that SentencePiece normalises."""
    return unicodedata.normalize("NFKC", text).split()


def publish_context_use(scores: Scores, by_task: Values) -> None:
    """Publish how much shuffling the contexts raises perplexity. Warn of a small or insignificant rise."""
    scores.stage_scores.summary["context"] = by_task
    for system in filter(uses_run_model, scores.predictions):
        for task, use in by_task.items():
            scores.stage_scores.about(system, task).diagnostics["context"] = use
            if use.get("dialogues", use["n"]) < FEWEST_DIALOGUES:
                continue
            if use["ratio_interval"][0] <= 1:
                reason = "shuffled contexts give about the same perplexity"
                scores.warn("context", system, f"The model shows no use of its context: {reason}.", task)
            elif use["ratio"] < SUBSTANTIAL_RATIO:
                reason = f"shuffled contexts raise perplexity by less than {SUBSTANTIAL_RATIO - 1:.0%}"
                scores.warn("context", system, f"The model makes little use of its context: {reason}.", task)


def publish_lengths(scores: Scores, counts: Values) -> None:
    """Publish how many contexts and responses were truncated, and count the truncated replies."""
    cut = {name: sum("cut" in row.evidence for row in rows) for name, rows in scores.predictions.items()}
    counts = counts | {"cut_replies": {name: count for name, count in cut.items() if count}}
    scores.stage_scores.summary["lengths"] = counts
    scores.stage_scores.notes += [sentence for sentence, count in length_sentences(counts).items() if count]


def length_sentences(counts: Values) -> dict[str, int]:
    """Map a sentence about each length limit to the number of texts that the limit truncated."""
    limits, train, test, cut = (counts[key] for key in ("limits", "train", "test", "cut_replies"))
    split = SPLIT_TITLES[counts.get("split", "test")]  # the split that the counts under `test` come from
    contexts = (
        f"{test['lost_turns']:,} of {test['examples']:,} {split} contexts and {train['lost_turns']:,} of "
        f"{train['examples']:,} training contexts lost turns to fit in {limits['source']} tokens "
        "(data.source_tokens)."
    )
    responses = (
        f"{train['cut_responses']:,} of {train['examples']:,} training responses were truncated at "
        f"{limits['utterance']} tokens (data.utterance_tokens)."
    )
    by_system = ", ".join(
        f"{count:,} of {test['examples']:,} replies from {system}" for system, count in cut.items()
    )
    replies = f"{by_system or 'No replies'} were truncated at {limits['reply']} tokens (decode.max_tokens)."
    return {
        contexts: test["lost_turns"] + train["lost_turns"],
        responses: train["cut_responses"],
        replies: sum(cut.values()),
    }


def publish_recall(run: Run, scores: Scores) -> None:
    """Publish the recall of each approximate index, and warn if it is low."""
    name = run.values["knn"]["index"]
    systems = [system for system in scores.predictions if system.partition("+")[0] == "knn"]
    for task, (example, *_) in by_task(next(iter(scores.predictions.values()))).items():
        manifest = run.folder.datastore(example.language) / "manifest.json"
        index = read_json(manifest).get("index", {}) if manifest.is_file() else {}
        if (recall := index.get("recall", {}).get("value")) is None:
            continue
        for system in systems:
            scores.stage_scores.about(system, task).diagnostics["index"] = {"name": name, "recall": recall}
            if recall < GOOD_RECALL:
                text = (
                    f"A poor index may weaken kNN: knn.index={name} finds {recall:.0%} of the nearest keys."
                )
                scores.warn("index", system, text, task)
