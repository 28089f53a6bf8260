"""Reader for `data.references`, a file of extra reference replies for the test examples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from datamodules.corpora.custom.values import list_in
from datamodules.dialogue import References
from datamodules.example_files import FURTHER_REFERENCE_FIELDS, ExampleFile
from datamodules.examples import Examples
from retort_core.errors import UserError
from retort_core.lines import unescaped
from retort_core.tables import cells_of
from retort_core.text import letter_tokens, spelling


def read_references(path: Path, examples: Examples) -> References:
    file, references = ExampleFile(path), References()
    if file.records and isinstance(file.records[0][1], dict) and "dialogue" in file.records[0][1]:
        entries: Iterable[tuple[int, tuple[str, Any]]] = _by_dialogue(file.records, examples)
    else:
        entries = file.by_example(examples, FURTHER_REFERENCE_FIELDS).items()
    for row, (where, value) in entries:
        texts = (list_in(value) or cells_of(value)) if isinstance(value, str) else value
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise UserError(f"{where}: the references must be a list of texts.")
        if file.records is None:
            texts = list(map(unescaped, texts))
        true_reply = spelling(examples.response(row))
        if extra := [text.strip() for text in texts if spelling(text) not in ("", true_reply)]:
            references.setdefault(str(examples.task_of(row)), {})[examples.id(row)] = extra
    if not references:
        raise UserError(
            f"data.references={path} has no extra reference for any test example. Check that the file is "
            "for this corpus."
        )
    return references


def _by_dialogue(records: list[tuple[str, Any]], examples: Examples) -> Iterator[tuple[int, tuple[str, Any]]]:
    """Read the format of DailyDialog's `multireftest.json` (Gupta et al. 2019).

    Each turn has a `text` and a list of `responses` to it. The first of these is the true reply.
    Dialogues are matched by their words, so the file also works for a subset of its corpus, or for a parallel
    corpus that includes it.
    """
    records_by_text = defaultdict(list)
    for where, record in records:
        try:
            turns = record["dialogue"]
            records_by_text[_letters(turn["text"] for turn in turns)].append(
                (where, [turn.get("responses", [])[1:] for turn in turns])
            )
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{where} must have a dialogue whose turns each have a text and responses."
            ) from error
    for task, rows in examples.rows_by_task().items():
        # A dialogue that occurs twice has two records. Its first occurrence gets the first record.
        record_cycles = {letters: cycle(copies) for letters, copies in records_by_text.items()}
        matches = [
            next(record_cycles.get(_letters(dialogue.utterances[task.response]), iter(())), None)
            for dialogue in examples.dialogues
        ]
        for row in rows.tolist():
            match, dialogue = matches[examples.dialogue[row]], examples.dialogues[examples.dialogue[row]]
            turn = examples.turn[row] - dialogue.grounded  # not counting a persona or document
            if match is not None and len(match[1]) == len(dialogue) and turn:
                yield row, (match[0], match[1][turn - 1])


def _letters(utterances: Iterable[str]) -> str:
    return "".join(letter_tokens(" ".join(utterances)))
