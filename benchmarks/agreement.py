"""How well each metric follows people's ratings of single replies: `python benchmarks/agreement.py [--json]`.

It needs DailyDialog and two sets of ratings under $RETORT_CORPORA. `KEY=VALUE` words choose further
metrics, as for `retort measure`.
"""

import csv
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from scipy.stats import bootstrap, spearmanr

from datamodules.corpora import dailydialog
from datamodules.dialogue import ReadRequest
from evaluation.metric import Metric, Replies
from evaluation.predictions import Prediction
from retort.commands.train import ConfigDir, Settings
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.targets import make_metrics
from retort_core.lines import read_lines
from retort_core.text import letter_tokens
from speed.inputs import corpora_folder

Rated = tuple[list[str], list[str], str, float]  # context, references (the corpus's own first), reply, rating
_NOT_PER_REPLY = ("dist1", "dist2", "sacrebleu")


def gupta(folder: Path) -> Iterator[Rated]:
    for row in csv.DictReader(read_lines(folder / "gupta" / "mturk_rating_processed_output.csv")):
        others = [own for own in row["all_references"].split("\t") if own != row["prevgt"]]
        yield (
            row["context"].split("||||"),
            [row["prevgt"], *others],
            row["response"],
            float(row["human_average_rating"]),
        )


def zhao(folder: Path, corpus: Path) -> Iterator[Rated]:
    """Its file has no references, so each is looked up in DailyDialog by the end of its context."""

    def key(context: Any) -> str:
        return "".join(letter_tokens(" ".join(context[-2:])))

    splits = dailydialog.read(ReadRequest(corpus, ("en",))).splits
    texts = [own.utterances["en"] for split in ("train", "valid", "test") for own in splits[split]]
    following = {key(text[:turn]): text[turn] for text in texts for turn in range(1, len(text))}
    ratings = json.loads((folder / "zhao" / "turn_overall_ratings.json").read_bytes())["dailydialog-zhao"]
    for line, rating in zip(read_lines(folder / "zhao" / "dailydialog-zhao_text.txt"), ratings, strict=True):
        _, *context, reply = line.split("\t")
        yield context, [following.get(key(context), "")], reply, rating


def agreement(rated: list[Rated], metrics: dict[str, Metric]) -> dict[str, Any]:
    rows = [
        Prediction(
            f"{number}:1", "en-en", context, references[0], reply, False, other_references=references[1:]
        )
        for number, (context, references, reply, _) in enumerate(rated)
    ]
    ratings, contexts = np.array([own[3] for own in rated]), np.array([" ".join(own[0]) for own in rated])
    versions = {"": Replies(replace(row, other_references=[]) for row in rows)}
    if any(row.other_references for row in rows):
        versions["_all_references"] = Replies(rows)
    figures = {}
    for name, metric in metrics.items():
        if name not in _NOT_PER_REPLY and metric.applies(versions[""]):
            values = {
                suffix: metric.score(np.asarray(metric.counts(own), float))
                for suffix, own in versions.items()
            }
            for suffix, own in values.items():
                if not suffix or not np.array_equal(own, values[""]):
                    figures[name + suffix] = correlation(own, ratings, contexts)
    return {
        "replies": len(rows),
        "without_reference": sum(not row.reference for row in rows),
        "metrics": figures,
    }


def correlation(values: np.ndarray, ratings: np.ndarray, contexts: np.ndarray) -> dict[str, float]:
    """Spearman's, with a 95% interval that resamples whole contexts."""
    groups = [np.flatnonzero(contexts == context) for context in np.unique(contexts)]

    def spearman(chosen: np.ndarray) -> float:
        rows = np.concatenate([groups[group] for group in chosen])
        return float(spearmanr(values[rows], ratings[rows]).statistic)

    everything = np.arange(len(groups))
    low, high = bootstrap(
        [everything], spearman, n_resamples=1000, method="percentile", rng=0
    ).confidence_interval
    return {"spearman": spearman(everything), "low": float(low), "high": float(high)}


def main(
    settings: Settings = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    config_dir: ConfigDir = None,
) -> None:
    metrics, corpora = (
        make_metrics(compose_config(parse_overrides(settings or []), config_dir)),
        corpora_folder(),
    )
    if not (folder := corpora / "dailydialog-eval").is_dir():
        raise typer.BadParameter(
            "$RETORT_CORPORA must hold dailydialog and dailydialog-eval: see CONTRIBUTING.md."
        )
    sets = {"gupta": list(gupta(folder)), "zhao": list(zhao(folder, corpora / "dailydialog"))}
    # Some of Zhao's replies are the reference itself, which flatters every score that compares the two.
    sets["zhao_other_replies"] = [
        own for own in sets["zhao"] if letter_tokens(own[1][0]) not in ([], letter_tokens(own[2]))
    ]
    figures = {name: agreement(rated, metrics) for name, rated in sets.items()}
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for name, own in figures.items():
        print(f"{name}: {own['replies']} replies, {own['without_reference']} of them without a reference")
        for metric, found in own["metrics"].items():
            print(f"  {metric:<24}{found['spearman']:6.2f}  ({found['low']:.2f} to {found['high']:.2f})")


if __name__ == "__main__":
    typer.run(main)
