"""The tables and sample dialogues that `retort audit` prints.

A validation or test dialogue is leaked if it nearly copies training data. It is novel if it is neither leaked
nor a paraphrase of training data.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

from rich import box
from rich.console import Console
from rich.table import Table

from datamodules.audit.audited import HELD_OUT, AuditedCorpus, Finding
from datamodules.audit.terms import audited_text
from datamodules.dialogue import PAIR_SPLITS, SPLITS, Corpus, Dialogue
from datamodules.examples import Examples
from datamodules.settings import DataSettings
from retort.reports.display import plain
from retort.reports.layout import Grid, Line
from retort_core.terminal import visible
from retort_core.text import word_tokens

_COUNT_TITLES = {
    "examples": "Examples",
    "dialogues": "Dialogues",
    "leaked_dialogues": "of which leaked",
    "paraphrased_dialogues": "paraphrased",
    "novel_dialogues": "novel",
}
_AUDITED_SPLITS = (*HELD_OUT, PAIR_SPLITS["valid"])
_TURNS_SHOWN = 4
_PAIR_TURNS_SHOWN, _PAIR_CHARACTERS = 40, 400


def split_counts(corpus: Corpus, audited: AuditedCorpus, settings: DataSettings) -> dict[str, dict[str, int]]:
    """Return each split's counts. `dialogues` is all that were read, but `examples` only what a run uses.

    If the corpus has preference pairs, the count `rejected_replies` is added.
    """
    counts = {
        split: {
            "dialogues": len(dialogues),
            "examples": len(Examples.cut(audited.splits[split], settings.parsed_tasks, settings.turns)),
            "bad_labels": sum(dialogue.bad_labels for dialogue in dialogues),
            "leaked_dialogues": len(audited.leaked[split]),
            "paraphrased_dialogues": _size(audited, split, "clean") - _size(audited, split, "novel"),
            "novel_dialogues": _size(audited, split, "novel"),
        }
        for split, dialogues in corpus.splits.items()
    }
    rejected = {split: sum(bool(each.rejected) for each in audited.splits[split]) for split in counts}
    if any(rejected.values()):
        return {split: counts[split] | {"rejected_replies": rejected[split]} for split in counts}
    return counts


def _size(audited: AuditedCorpus, split: str, subset: str) -> int:
    return int(audited.in_subset(split, subset).sum()) if split in _AUDITED_SPLITS else 0


def utterance_counts(splits: Mapping[str, Sequence[Dialogue]]) -> dict[str, dict[str, float]]:
    """Return each language's counts over all splits. As in the metrics, a punctuation mark is a token."""
    dialogues: Counter[str] = Counter()
    utterances, tokens = dialogues.copy(), dialogues.copy()
    for dialogue in chain.from_iterable(splits[split] for split in SPLITS):
        for language, texts in dialogue.utterances.items():
            dialogues[language] += 1
            utterances[language] += len(texts)
            tokens[language] += len(word_tokens(" ".join(texts)))
    return {
        language: {
            "dialogues": count,
            "utterances": utterances[language],
            "utterances_per_dialogue": utterances[language] / count,
            "tokens_per_utterance": tokens[language] / max(1, utterances[language]),
        }
        for language, count in dialogues.items()
    }


def figures_grid(title: str, first_heading: str, rows: Mapping[str, Mapping[str, float]]) -> Grid:
    header = [first_heading, *(name.replace("_", " ").capitalize() for name in next(iter(rows.values())))]
    lines = [Line([name, *map(_figure_text, figures.values())]) for name, figures in rows.items()]
    return Grid(title, header, lines)


def _figure_text(figure: float) -> str:
    return f"{figure:,}" if isinstance(figure, int) else f"{figure:.1f}"


def print_counts(counts: Mapping[str, Mapping[str, int]], notes: Sequence[str], console: Console) -> None:
    table = Table("Split", box=box.SIMPLE_HEAD)
    for title in _COUNT_TITLES.values():
        table.add_column(title, justify="right")
    for split, row in counts.items():
        # Only validation and test dialogues are checked for leaks, so the training row is shorter.
        keys = _COUNT_TITLES if split in _AUDITED_SPLITS else ("examples", "dialogues")
        table.add_row(split, *(f"{row[key]:,}" for key in keys))
    console.print(table)
    if bad_labels := sum(row["bad_labels"] for row in counts.values()):
        console.print(f"Dialogues whose topic, act or emotion labels are unusable: {bad_labels:,}.")
    if "rejected_replies" in counts["train"]:
        by_split = ", ".join(f"{split} {row['rejected_replies']:,}" for split, row in counts.items())
        console.print(f"Examples with a rejected reply: {by_split}.")
    for note in notes:
        console.print(plain(note))


def first_examples(examples: Examples, count: int = 3) -> str:
    """Format the first `count` dialogues, to reveal a misread file. Each is shown as its last example."""
    last_rows = dict(zip(examples.dialogue[:10_000].tolist(), range(10_000), strict=False))
    lines = ["Training examples, as they were read:"]
    for row in list(last_rows.values())[:count]:
        past, grounded = examples.past(row), examples.dialogue_of(row).grounded
        lines.append("")
        if grounded:  # the first turn is a persona or a system prompt
            lines.append(f"  grounding: {_printable_turn(past[0])}")
            past = past[1:]
        if len(past) > _TURNS_SHOWN:
            lines.append(f"  (earlier turns not shown: {len(past) - _TURNS_SHOWN})")
        lines += [f"  context:  {_printable_turn(turn)}" for turn in past[-_TURNS_SHOWN:]]
        lines.append(f"  response: {_printable_turn(examples.response(row))}")
        if (rejected := examples.rejected(row)) is not None:
            lines.append(f"  rejected: {_printable_turn(rejected)}")
    return "\n".join(lines) + "\n"


def _printable_turn(turn: str) -> str:
    return visible(_truncated(turn, 100))


def _truncated(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def print_closest_pairs(
    corpus: Corpus, findings: Mapping[str, Sequence[Finding]], count: int, console: Console
) -> None:
    """Print the closest near copies and then the closest paraphrases, each beside its training dialogue.

    `findings` has the result of the leak check for each validation and test dialogue, by split.
    """
    numbered = [(split, *pair) for split in ("test", "valid") for pair in enumerate(findings[split])]
    copies = [
        (finding.overlap.share, f"{finding.overlap.share:.0%} shared", split, number, finding.overlap.closest)
        for split, number, finding in numbered
        if finding.overlap.closest is not None and not finding.is_paraphrase
    ]
    paraphrases = [
        (
            finding.similarity.cosine,
            f"paraphrase, cosine {finding.similarity.cosine:.2f}",
            split,
            number,
            finding.similarity.closest,
        )
        for split, number, finding in numbered
        if finding.similarity.closest is not None and finding.is_paraphrase
    ]
    for pairs in (copies, paraphrases):
        for _, similarity_text, split, number, closest in sorted(pairs, key=lambda pair: -pair[0])[:count]:
            table = Table(box=box.SIMPLE_HEAD, expand=True)
            table.add_column(f"{split} dialogue {number + 1}: {similarity_text}", ratio=1)
            table.add_column(f"train dialogue {closest + 1}", ratio=1)
            sides = (corpus.splits[split][number], corpus.splits["train"][closest])
            rows = list(zip_longest(*map(audited_text, sides), fillvalue=""))
            for turns in rows[:_PAIR_TURNS_SHOWN]:
                table.add_row(*(plain(_truncated(turn, _PAIR_CHARACTERS)) for turn in turns))
            if len(rows) > _PAIR_TURNS_SHOWN:
                table.add_row("…", "…")
            console.print(table)
