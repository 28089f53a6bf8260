"""Print two public sets of rated replies as records for `retort agreement`.

Usage: `python benchmarks/rated_replies.py`. DailyDialog and the ratings must be under $RETORT_CORPORA.
"""

import csv
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from datamodules.corpora import dailydialog
from datamodules.dialogue import ReadRequest
from retort_core.lines import read_lines
from retort_core.text import letter_tokens
from speed.inputs import corpora_folder


def gupta(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the ratings of Gupta et al. (2019), once with one reference and once with all references."""
    for row in csv.DictReader(read_lines(folder / "gupta" / "mturk_rating_processed_output.csv")):
        record = {
            "context": row["context"].split("||||"),
            "reply": row["response"],
            "reference": row["prevgt"],
            "rating": float(row["human_average_rating"]),
        }
        yield {"set": "gupta", **record}
        others = [text for text in row["all_references"].split("\t") if text != row["prevgt"]]
        yield {"set": "gupta_all_references", **record, "other_references": others}


def zhao(folder: Path, corpus: Path) -> Iterator[dict[str, Any]]:
    """Yield the ratings of Zhao et al. (2020). They lack references, which are looked up in DailyDialog."""

    def key(context: Sequence[str]) -> str:
        return "".join(letter_tokens(" ".join(context[-2:])))

    splits = dailydialog.read(ReadRequest(corpus, ("en",))).splits
    texts = [dialogue.utterances["en"] for split in ("train", "valid", "test") for dialogue in splits[split]]
    references_by_context = {key(text[:turn]): text[turn] for text in texts for turn in range(1, len(text))}
    ratings = json.loads((folder / "zhao" / "turn_overall_ratings.json").read_bytes())["dailydialog-zhao"]
    for line, rating in zip(read_lines(folder / "zhao" / "dailydialog-zhao_text.txt"), ratings, strict=True):
        _, *context, reply = line.split("\t")
        reference = references_by_context.get(key(context))
        record = {"context": context, "reply": reply, "reference": reference, "rating": rating}
        yield {"set": "zhao", **record}
        # Some replies equal their reference, which inflates every metric that compares the two.
        if reference and letter_tokens(reference) != letter_tokens(reply):
            yield {"set": "zhao_other_replies", **record}


if __name__ == "__main__":
    corpora = corpora_folder()
    if not (ratings := corpora / "dailydialog-eval").is_dir():
        sys.exit("$RETORT_CORPORA must hold dailydialog and dailydialog-eval: see CONTRIBUTING.md.")
    for record in (*gupta(ratings), *zhao(ratings, corpora / "dailydialog")):
        print(json.dumps(record))
