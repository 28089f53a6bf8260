"""What `retort audit` shows."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from rich import box
from rich.console import Console
from rich.table import Table

from datamodules.audit.audited import AuditedCorpus
from datamodules.audit.overlap import Overlap
from datamodules.dialogue import Corpus, Dialogue
from datamodules.examples import Examples
from datamodules.settings import DataSettings
from retort.reports.display import plain


def split_counts(corpus: Corpus, audited: AuditedCorpus, settings: DataSettings) -> dict[str, dict[str, int]]:
    """`dialogues` counts all that were read; `examples`, those that a run would use."""
    return {
        split: {
            "dialogues": len(dialogues),
            "examples": len(Examples.cut(audited.splits[split], settings.parsed_tasks, settings.turns)),
            "bad_labels": sum(dialogue.bad_labels for dialogue in dialogues),
            "leaked_dialogues": len(audited.leaked[split]),
        }
        for split, dialogues in corpus.splits.items()
    }


def print_counts(counts: Mapping[str, Mapping[str, int]], notes: Sequence[str], console: Console) -> None:
    table = Table("Split", box=box.SIMPLE_HEAD)
    for title in ("Dialogues", "Examples", "Bad labels", "Leaked dialogues"):
        table.add_column(title, justify="right")
    for split, row in counts.items():
        table.add_row(split, *(f"{count:,}" for count in row.values()))
    console.print(table)
    for note in notes:
        console.print(plain(note))


def print_closest_pairs(
    corpus: Corpus, overlaps: Mapping[str, Sequence[Overlap]], count: int, console: Console
) -> None:
    pairs = [
        (overlap.share, split, number, overlap.closest)
        for split in ("test", "valid")
        for number, overlap in enumerate(overlaps[split])
        if overlap.closest is not None
    ]
    for share, split, number, closest in sorted(pairs, key=lambda pair: -pair[0])[:count]:
        table = Table(box=box.SIMPLE_HEAD, expand=True)
        table.add_column(f"{split} dialogue {number + 1}: {share:.0%} shared", ratio=1)
        table.add_column(f"train dialogue {closest + 1}", ratio=1)
        sides = (corpus.splits[split][number], corpus.splits["train"][closest])
        for turns in zip_longest(*map(_judged_text, sides), fillvalue=""):
            table.add_row(*map(plain, turns))
        console.print(table)


def _judged_text(dialogue: Dialogue) -> tuple[str, ...]:
    return dialogue.utterances.get("en") or next(iter(dialogue.utterances.values()))
