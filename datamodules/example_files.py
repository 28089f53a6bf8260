"""Files with one entry per test example: either lines in the examples' order, or records with ids.

A row is an example's index in the test split. A location (`where`) names a file and a line, for messages.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules.corpora.custom.values import fields_shown, has_words, list_in
from datamodules.corpora.file_formats import FORMAT_OF_SUFFIX, json_records, parquet_records
from datamodules.corpora.sources import Source
from datamodules.examples import Examples
from retort_core.errors import UserError
from retort_core.lines import MAX_UNPACKED_BYTES, count_to_last_nonblank, unescaped
from retort_core.tables import Header, find_header, fold_name, rows_below
from retort_core.text import spelling

REPLY_FIELDS = (
    "prediction",
    "predict",
    "reply",
    "response",
    "hypothesis",
    "output",
    "generated_text",
    "text",
)
REFERENCE_FIELDS = ("reference", "label", "target", "gold")
FURTHER_REFERENCE_FIELDS = ("references", "other_references")

_COLUMNS = ("id", "task", *REPLY_FIELDS, *REFERENCE_FIELDS, *FURTHER_REFERENCE_FIELDS)
_MISMATCH_ADVICE = "Run `retort examples` with the same settings to list the test examples."


class Record(dict[str, Any]):
    """A record's fields, keyed by normalised name. `written` keeps the file's spelling, for messages."""

    def __init__(self, written: dict[str, Any]) -> None:
        super().__init__({fold_name(key): field for key, field in written.items()})
        self.written = written

    def written_name(self, name: str) -> str:
        return next(key for key in self.written if fold_name(key) == fold_name(name))


@dataclass
class ExampleFile:
    """A user's file of replies or references: plain text, JSON, a table or Parquet."""

    path: Path
    columns: Sequence[str] = _COLUMNS  # the names that identify a table's header

    @cached_property
    def lines(self) -> list[str]:
        return list(Source(self.path).lines(longest=MAX_UNPACKED_BYTES))

    @cached_property
    def records(self) -> list[tuple[str, Any]] | None:
        """The records with their locations, or None for plain text. Tabs alone do not make it a table."""
        source = Source(self.path)
        if (file_format := FORMAT_OF_SUFFIX.get(source.suffix)) == "parquet":
            records = parquet_records(source)
        elif file_format != "json" and (header := self._header(source.suffix)):
            header.refuse_duplicate_columns(self.columns, str(source))
            records = rows_below(header, self.lines, str(source), hint=" Or save the file as JSON Lines.")
        elif file_format == "json" or "".join(self.lines[:9]).lstrip()[:2] == '{"':
            is_json_file = source.suffix == ".json"
            records = json_records(source, lambda items: is_json_file or dict in map(type, items))
        else:
            return None
        return [(source.at(line), _checked_record(value, source.at(line))) for line, value, _ in records]

    def replies(self, examples: Examples, keep_marks: bool = False) -> list[str]:
        """Return the reply to each example.

        In a plain text file, a literal `\\n` becomes a line break, unless `keep_marks` is true.
        """
        if not (self.lines if self.records is None else self.records):
            raise UserError(f"{self.path} is empty.")
        entries = self.by_example(examples, REPLY_FIELDS)
        if missing := [row for row in range(len(examples)) if row not in entries]:
            others = f", nor to {len(missing) - 1:,} more" if len(missing) > 1 else ""
            raise UserError(f"{self.path} has no reply to {named(examples, missing[0])}{others}.")
        replies = [_reply(*entries[row]) for row in range(len(examples))]
        return list(map(unescaped, replies)) if self.records is None and not keep_marks else replies

    def scored_pairs(
        self, prediction: str | None = None, reference: str | None = None
    ) -> tuple[list[str], list[list[str]]]:
        """Return each record's reply and references, from the named fields or else the default fields."""
        if not self.records or not isinstance(self.records[0][1], dict):
            raise UserError(
                f"{self.path} holds no records with a prediction and a reference. Give JSON Lines or a table "
                "with a header, or name a file of references after this one."
            )
        reply_fields = [name for name in REPLY_FIELDS if fold_name(name) != fold_name(reference or "")]
        replies, references = [], []
        for where, record in self.records:
            if not isinstance(record, dict):
                raise UserError(f"{where} is not a record with a prediction and a reference.")
            keys: Sequence[str] = [prediction] if prediction else reply_fields
            replies.append(_reply(where, _value(where, record, keys, "Name it with --prediction.")))
            further = [key for key in FURTHER_REFERENCE_FIELDS if fold_name(key) in record and not reference]
            given = [record[fold_name(key)] for key in further]
            if reference or "reference" in record or not further:
                keys = [reference or "reference"] if reference or "reference" in record else REFERENCE_FIELDS
                given.insert(0, _value(where, record, keys, "Name it with --reference."))
            references.append([text for value in given for text in references_in(where, value)])
            if not references[-1]:
                raise UserError(f"{where}: the reference is blank. Remove this record.")
        return replies, references

    def by_example(self, examples: Examples, keys: Sequence[str]) -> dict[int, tuple[str, Any]]:
        """Map each example's row to its location in the file and its value.

        The value is a line of text, or the record's field that is named in `keys`.
        """
        if self.records is None:
            count = min(len(self.lines), max(len(examples), count_to_last_nonblank(self.lines)))
            lines = [(f"{self.path}, line {index + 1}", self.lines[index]) for index in range(count)]
            return self._in_order(lines, examples)
        values = [(where, _value(where, record, keys)) for where, record in self.records]
        if not any(isinstance(record, dict) and "id" in record for _, record in self.records):
            entries = self._in_order(values, examples)
            for row, (where, record) in enumerate(self.records):
                _require_same_example(where, record, self._reference_key, examples, row)
            return entries
        rows = {(str(examples.task_of(row)), examples.id(row)): row for row in range(len(examples))}
        entries = {}
        for (where, record), value in zip(self.records, values, strict=True):
            row = _row_of(where, record, rows, examples)
            _require_same_example(where, record, self._reference_key, examples, row)
            if row in entries:
                raise UserError(
                    f"{where} repeats {named(examples, row)}, which is already at {entries[row][0]}."
                )
            entries[row] = value
        return entries

    def _header(self, suffix: str) -> Header | None:
        """Return the table's header, if the file is a table.

        A .csv file always has a header. In other files, a header must have at least two known column names,
        because a reply could happen to equal a single name, such as "text".
        """

        def fits(header: Header) -> bool:
            return sum(map(bool, map(header.column, self.columns))) > 1 and header.has_plain_names

        header = find_header(self.lines, self.columns, fits)
        return header if header and (suffix == ".csv" or fits(header)) else None

    @cached_property
    def _reference_key(self) -> str:
        """The name of the field that holds the references.

        A `label`, `target` or `gold` field with few distinct values holds class labels, so it is skipped.
        """
        records = [record for _, record in self.records or () if isinstance(record, dict)]
        for key in REFERENCE_FIELDS:
            texts = [str(record[key]) for record in records if isinstance(record.get(key), str | list)]
            if texts and (key == "reference" or 2 * len(set(filter(has_words, texts))) > len(texts)):
                return key
        return "reference"

    def _in_order(self, values: list[tuple[str, Any]], examples: Examples) -> dict[int, tuple[str, Any]]:
        """Match the values to the examples by position. Raise UserError if their numbers differ."""
        if len(values) != len(examples):
            if len(values) < len(examples):
                fault = f"it ends before {named(examples, len(values))}"
            else:
                fault = f"the first extra one is at {values[len(examples)][0]}"
            raise UserError(
                f"{self.path} has {len(values):,} entries for {len(examples):,} test examples: {fault}."
                f"{_turns_hint(examples, len(values))} {_MISMATCH_ADVICE}"
            )
        return dict(enumerate(values))


def named(examples: Examples, row: int) -> str:
    """Return the phrase that identifies an example in messages."""
    return f"example {examples.id(row)} of {examples.task_of(row)}"


def _turns_hint(examples: Examples, count: int) -> str:
    """Return a hint if some value of `data.turns` would give `count` examples."""
    for turns in ("all", "hdld", "released"):
        if len(Examples.cut(examples.dialogues, examples.tasks, turns)) == count:
            return f" That matches the number of examples with data.turns={turns}."
    return ""


def _checked_record(value: Any, where: str) -> Any:
    """Reject invalid Unicode, and wrap a dict as a Record."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where} has an incomplete Unicode escape (half of a surrogate pair). Remove it."
        ) from error
    return Record(value) if isinstance(value, dict) else value


def _value(where: str, record: Any, keys: Sequence[str], advice: str = "") -> Any:
    """Return the record's only field among `keys`. A value that is not a Record is returned unchanged."""
    if not isinstance(record, Record):
        return record
    present = [key for key in keys if fold_name(key) in record]
    if len(present) > 1:
        raise UserError(
            f"{where} has {' and '.join(map(record.written_name, present))}, and "
            f"{'either' if len(present) == 2 else 'any'} could be meant. "
            f"{advice or 'Keep one, and rename the rest. If one is the true reply, name it reference.'}"
        )
    if present:
        return record[fold_name(present[0])]
    problem = f"{where} has none of the keys {', '.join(keys)}."
    raise UserError(f"{problem} Its fields are:{fields_shown(record.written)}{advice}".strip())


def _reply(where: str, value: Any) -> str:
    if not isinstance(value, str) and type(value) is not int:
        raise UserError(f'{where}: the reply must be text. Write an empty reply as "".')
    return str(value).strip()


def references_in(where: str, value: Any) -> list[str]:
    """Return the non-blank texts in a value, which is one reference or a list of references."""
    items = list_in(value)
    if items is None or (isinstance(value, str) and not all(isinstance(item, str) for item in items)):
        items = [] if value is None else [value]
    if not all(isinstance(item, str) or type(item) is int for item in items):
        raise UserError(f"{where}: a reference must be a text or a list of texts.")
    return [text for item in items if (text := str(item).strip())]


def _row_of(where: str, record: Any, rows: dict[tuple[str, str], int], examples: Examples) -> int:
    if not isinstance(record, dict) or "id" not in record:
        raise UserError(
            f"{where} has no id, but other records have one. Give an id to every record, or to none."
        )
    if "task" not in record and len(examples.tasks) > 1:
        raise UserError(
            f"{where} has no task field, which is required because data.tasks lists several tasks."
        )
    task, name = str(record.get("task", examples.tasks[0])).strip().lower(), str(record["id"]).strip()
    if (task, name) not in rows:
        raise UserError(f"{where} matches no example: {task} has no test example {name}. {_MISMATCH_ADVICE}")
    return rows[task, name]


def _require_same_example(where: str, record: Any, key: str, examples: Examples, row: int) -> None:
    """Raise UserError if the record has a task or a reference that differs from the example's."""
    if not isinstance(record, dict):
        return
    given = record.get(key)
    texts = list_in(given) or ([] if given in (None, "", []) else [given])
    # Compare the whole value as well as its items, because a reference may merely look like a list. Compare
    # them as strings, because a spreadsheet may have saved "42" as a number.
    spellings = {spelling(str(text)) for text in (given, *texts)}
    task = str(record.get("task")).strip().lower()
    is_other_task = task in map(str, examples.tasks) and task != str(examples.task_of(row))
    if is_other_task or (texts and spelling(examples.response(row)) not in spellings):
        cause = "is for other data" if "id" in record else "is in a different order or is for other data"
        raise UserError(
            f"{where} has a different {'task' if is_other_task else key} from {named(examples, row)}, "
            f"so the file {cause}. {_MISMATCH_ADVICE}"
        )
