"""A file of predictions and a file of references, paired line by line."""

from collections.abc import Sequence
from pathlib import Path

from retort_core.errors import UserError
from retort_core.lines import read_lines


def read_aligned(predictions_path: Path, references_path: Path) -> tuple[list[str], list[str]]:
    """A blank prediction is an empty reply. Blank lines after the last reference are no examples."""
    for path in (predictions_path, references_path):
        if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
            raise UserError(
                f"{path} is named as a table or JSON, whose syntax would be scored as words. "
                "Give a .txt file with one reply per line, or score a run with `retort compare`."
            )
    predictions, references = read_lines(predictions_path), read_lines(references_path)
    while references and not references[-1].strip():
        references.pop()
    while len(predictions) > len(references) and not predictions[-1].strip():
        predictions.pop()
    if not references:
        raise UserError(f"{references_path} holds no references.")
    if len(predictions) != len(references):
        raise UserError(
            f"{predictions_path} has {len(predictions):,} lines and {references_path} has "
            f"{len(references):,}. Each reference needs a line of prediction, blank for an empty reply."
        )
    for number, reference in enumerate(references, start=1):
        if not reference.strip():
            raise UserError(
                f"{references_path}, line {number}: the reference is blank. Remove this line from both files."
            )
    return predictions, references


def guess_language(references: Sequence[str]) -> str:
    """zh if most letters are Han, else en: scoring treats all other languages alike."""
    letters = [character for reference in references for character in reference if character.isalpha()]
    return "zh" if 2 * sum("\u3400" <= letter <= "\u9fff" for letter in letters) > len(letters) else "en"
