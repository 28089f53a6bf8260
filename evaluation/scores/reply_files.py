"""Reading other tools' replies and references from text files, and refusing tokenizer artifacts."""

import re
from collections.abc import Sequence
from pathlib import Path

from retort_core.errors import UserError
from retort_core.lines import count_to_last_nonblank, read_lines, unescaped
from retort_core.tables import cells_of

_SUBWORD = r"(?<=[^\s@])@@(?= |$)|▁|(?<= )##(?=\w)|(?<!\S)Ġ(?=[a-z]{2})"
_SPECIAL = (
    r"(?i)</?s>|<(?:pad|[sbe]os|end|start|extra_id_\d+)>|\[(?:pad|cls|sep)\]|<\|(?!unk\|)\w+\|>"
    r"|(?<!\w)_+(?:eou|eot|end|start)_*(?!\w)"
)
_ID_OR_SCORE_COLUMN = r"^(?:[A-Z]-\d+|-?\d+(?:\.\d+)?(?:e-?\d+)?)(?=\t.| \|\|\| )"
_ARTIFACTS = {
    _SUBWORD: "a subword mark. Join the subwords first",
    _SPECIAL: "a special token. Remove it, or decode without special tokens",
    _ID_OR_SCORE_COLUMN: "a decoder's id or score. Keep only the column with the text",
}


def read_aligned(
    predictions_path: Path, references_paths: Sequence[Path], keep_marks: bool = False
) -> tuple[list[str], list[list[str]]]:
    """Return the predictions, and each prediction's references from all of the files.

    Tabs separate several references on one line. A blank prediction is an empty reply. Blank lines after the
    last reference are ignored. Unless `keep_marks` is true, a literal `\\n` becomes a line break, and
    tokenizer artifacts raise UserError.
    """
    refuse_tables(predictions_path, (".csv", ".tsv", ".json", ".jsonl", ".ndjson"))
    for path in references_paths:
        refuse_tables(path, (".csv", ".json", ".jsonl", ".ndjson"))
    files = {path: read_lines(path) for path in references_paths}
    count, longest = max((count_to_last_nonblank(lines), str(path)) for path, lines in files.items())
    if not count:
        raise UserError(f"{longest} holds no references.")
    predictions = read_lines(predictions_path)
    for path, lines in [(predictions_path, predictions), *files.items()]:
        if not count_to_last_nonblank(lines) <= count <= len(lines):
            line_count = min(len(lines), max(count, count_to_last_nonblank(lines)))
            raise UserError(
                f"{path} has {line_count:,} lines and {longest} has {count:,}. "
                "Each example needs a line in every file, blank if it has no text."
            )
        if not keep_marks:
            refuse_artifacts(path, lines, "line")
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


def refuse_artifacts(path: Path, texts: Sequence[str], unit: str = "reply") -> None:
    """Refuse subword marks, special tokens and a decoder's id or score columns.

    `unit` is the word for one text in the error message, such as "line".
    """
    for pattern, advice in _ARTIFACTS.items():
        search = re.compile(pattern).search
        if hits := [(number, match[0]) for number, text in enumerate(texts, 1) if (match := search(text))]:
            (number, mark), others = hits[0], len(hits) - 1
            where = f"{unit} {number}" + (f" and {others:,} more" if others else "")
            raise UserError(
                f"{path}, {where}: {mark} would be scored as text, but looks like {advice}. To score it "
                "anyway, add --keep-marks."
            )


def refuse_tables(path: Path, suffixes: Sequence[str]) -> None:
    if Path(path.name.lower().removesuffix(".gz")).suffix in suffixes:
        raise UserError(
            f"{path} has a table or JSON extension, and such a file's syntax would be scored as words. Give "
            ".txt files with one reply per line, or a single file whose records have both the reply and the "
            "reference."
        )
