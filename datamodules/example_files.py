"""Files with an entry for each test example: lines in the examples' order, or records with their ids."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules.corpora.custom.values import list_in
from datamodules.corpora.file_formats import json_records, parquet_records, table_records
from datamodules.corpora.sources import Source
from datamodules.examples import Examples
from retort_core.errors import UserError
from retort_core.lines import MAX_UNPACKED_BYTES, filled_length
from retort_core.tables import find_header, fold_name
from retort_core.text import spelling

_LISTING = "`retort examples` with the same settings lists them."


@dataclass
class ExampleFile:
    path: Path

    @cached_property
    def lines(self) -> list[str]:
        return list(Source(self.path).lines(longest=MAX_UNPACKED_BYTES))

    @cached_property
    def records(self) -> list[tuple[str, Any]] | None:
        """Each record with its place, or None for a file of text, in which tabs may divide references."""
        source = Source(self.path)
        if source.suffix == ".parquet":
            records = parquet_records(source)
        elif source.suffix == ".csv":
            header = find_header(self.lines, ["id", "task"], lambda _: False)
            records = table_records(source, header, self.lines) if header else iter(())
        elif source.suffix in (".json", ".jsonl", ".ndjson") or "".join(self.lines[:9]).lstrip()[:2] == '{"':
            records = json_records(
                source, lambda items: source.suffix == ".json" or any(isinstance(own, dict) for own in items)
            )
        else:
            return None
        return [(source.at(line), _checked(value, source.at(line))) for line, value, _ in records]

    def by_example(self, examples: Examples, keys: Sequence[str]) -> dict[int, tuple[str, Any]]:
        """Each example's place in the file, and its line or what its record has under one of `keys`."""
        if self.records is None:
            count = min(len(self.lines), max(len(examples), filled_length(self.lines)))
            lines = [
                (f"{self.path}, line {number}", line) for number, line in enumerate(self.lines[:count], 1)
            ]
            return self._in_order(lines, examples)
        values = [(where, _value(where, record, keys)) for where, record in self.records]
        if not any(isinstance(record, dict) and "id" in record for _, record in self.records):
            found = self._in_order(values, examples)
            for row, (where, record) in enumerate(self.records):
                _require_same_example(where, record, examples, row)
            return found
        rows = {(str(examples.task_of(row)), examples.id(row)): row for row in range(len(examples))}
        found = {}
        for (where, record), value in zip(self.records, values, strict=True):
            row = _row_of(where, record, rows, examples)
            if row in found:
                raise UserError(f"{where} repeats {named(examples, row)}, which is at {found[row][0]}.")
            found[row] = value
        return found

    def _in_order(self, values: list[tuple[str, Any]], examples: Examples) -> dict[int, tuple[str, Any]]:
        if len(values) != len(examples):
            if len(values) < len(examples):
                fault = f"it ends before {named(examples, len(values))}"
            else:
                fault = f"the first extra one is at {values[len(examples)][0]}"
            raise UserError(
                f"{self.path} has {len(values):,} entries for {len(examples):,} test examples: {fault}."
                f"{_turns_hint(examples, len(values))} {_LISTING}"
            )
        return dict(enumerate(values))


def named(examples: Examples, row: int) -> str:
    return f"example {examples.id(row)} of {examples.task_of(row)}"


def _turns_hint(examples: Examples, count: int) -> str:
    for turns in ("all", "hdld", "released"):
        if len(Examples.cut(examples.dialogues, examples.tasks, turns)) == count:
            return f" All the examples under data.turns={turns} are that many."
    return ""


def _checked(value: Any, where: str) -> Any:
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} holds half of an escaped character.") from error
    return {fold_name(key): own for key, own in value.items()} if isinstance(value, dict) else value


def _value(where: str, record: Any, keys: Sequence[str]) -> Any:
    if not isinstance(record, dict):
        return record
    present = [key for key in keys if fold_name(key) in record]
    if len(present) > 1:
        raise UserError(
            f"{where} has {' and '.join(present)}, and {'either' if len(present) == 2 else 'any'} could be "
            "meant. Keep one, and remove or rename the rest. The true reply may be named reference."
        )
    if present:
        return record[fold_name(present[0])]
    raise UserError(
        f"{where} has none of the keys {', '.join(keys)}. It has {', '.join(record) or 'no key'}."
    )


def _row_of(where: str, record: Any, rows: dict[tuple[str, str], int], examples: Examples) -> int:
    if not isinstance(record, dict) or "id" not in record:
        raise UserError(f"{where} has no id, and other records have one.")
    if "task" not in record and len(examples.tasks) > 1:
        raise UserError(f"{where} has no task, which it needs because data.tasks has several.")
    task, name = str(record.get("task", examples.tasks[0])).strip().lower(), str(record["id"]).strip()
    if (task, name) not in rows:
        raise UserError(f"{where} is extra: {task} has no test example {name}. {_LISTING}")
    _require_same_example(where, record, examples, rows[task, name])
    return rows[task, name]


def _require_same_example(where: str, record: Any, examples: Examples, row: int) -> None:
    """By the record's task and reference, where it has them."""
    if not isinstance(record, dict):
        return
    given = record.get("reference")
    texts = list_in(given) or ([] if given in (None, "", []) else [given])
    # A text may only look like a list, and a spreadsheet or an exporter makes a number of "42".
    spellings = {spelling(str(text)) for text in (given, *texts)}
    is_other_task = str(record.get("task")).strip().lower() in set(map(str, examples.tasks)) - {
        str(examples.task_of(row))
    }
    if is_other_task or (texts and spelling(examples.response(row)) not in spellings):
        cause = "it is for other data" if "id" in record else "the file has another order or other data"
        raise UserError(
            f"{where} has another {'task' if is_other_task else 'reference'} than {named(examples, row)}, "
            f"so {cause}. {_LISTING}"
        )
