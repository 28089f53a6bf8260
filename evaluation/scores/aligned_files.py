"""A file of predictions and files of references, paired line by line."""

from collections.abc import Sequence
from pathlib import Path

from evaluation.scores.tokenizer_artifacts import refuse_leftovers
from retort_core.errors import UserError
from retort_core.lines import filled_length, read_lines, unescaped
from retort_core.tables import cells_of


def read_aligned(
    predictions_path: Path, references_paths: Sequence[Path], keep_marks: bool = False
) -> tuple[list[str], list[list[str]]]:
    """Each prediction, and its references from all the files. Tabs divide the references of a line.

    A blank prediction is an empty reply. Blank lines after the last reference are no examples. Without
    `keep_marks`, `\\n` is a line break, and what a decoder left behind is refused.
    """
    refuse_tables(predictions_path, (".csv", ".tsv", ".json", ".jsonl", ".ndjson"))
    for path in references_paths:
        refuse_tables(path, (".csv", ".json", ".jsonl", ".ndjson"))
    files = {path: read_lines(path) for path in references_paths}
    count, longest = max((filled_length(lines), str(path)) for path, lines in files.items())
    if not count:
        raise UserError(f"{longest} holds no references.")
    predictions = read_lines(predictions_path)
    for path, lines in [(predictions_path, predictions), *files.items()]:
        if not filled_length(lines) <= count <= len(lines):
            raise UserError(
                f"{path} has {min(len(lines), max(count, filled_length(lines))):,} lines and {longest} has "
                f"{count:,}. Each example needs a line in every file, blank if it has no text."
            )
        if not keep_marks:
            refuse_leftovers(path, lines, "line")
            lines[:] = map(unescaped, lines)
    references = [
        [text for lines in files.values() for text in cells_of(lines[row]) if text.strip()]
        for row in range(count)
    ]
    if [] in references:
        raise UserError(
            f"{longest}, line {references.index([]) + 1}: the reference is blank. "
            "Remove this line from every file."
        )
    return predictions[:count], references


def refuse_tables(path: Path, suffixes: Sequence[str]) -> None:
    if Path(path.name.lower().removesuffix(".gz")).suffix in suffixes:
        raise UserError(
            f"{path} is named as a table or JSON, whose syntax would be scored as words. "
            "Give .txt files with one reply per line, or one file alone with both in each record."
        )
