"""Helpers for reading a file of human ratings, shared by the readers of replies and of conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.corpora.custom.values import BadRecord, fields_shown, number_of, shown, structure_in
from datamodules.example_files import FURTHER_REFERENCE_FIELDS, ExampleFile, Record
from retort_core.errors import UserError
from retort_core.tables import fold_name

Records = Sequence[tuple[str, Any]]  # each record with its file and line, for error messages

REFERENCES = ("reference", *FURTHER_REFERENCE_FIELDS)
_FIELDS = ("context", "reply", "messages", "system", "rating", *REFERENCES, "set")


def read_rating_records(path: Path, named: Mapping[str, str]) -> Records:
    """Read JSON Lines, a table or Parquet. `named` maps default field names to the user's names."""
    names = {name: named.get(name, name) for name in _FIELDS}
    if not (records := ExampleFile(path, list(names.values())).records):
        raise UserError(
            f"{path} holds no records. Give JSON Lines or a table with {names['context']}, {names['reply']} "
            f"and {names['rating']}, or with {names['messages']} and {names['rating']}."
        )
    return records


@dataclass(frozen=True)
class FieldNames:
    """The names that a user's file has for the fields that are read."""

    names: dict[str, str]  # by each field's default name
    required: list[str]  # the default names of the fields that every record must have

    @classmethod
    def of(cls, required: Sequence[str], optional: Sequence[str], named: Mapping[str, str]) -> "FieldNames":
        """Apply the user's names in `named`. An optional field is required once the user names it."""
        for name, field in named.items():
            if name not in (*required, *optional):
                raise UserError(f"--{name} {field} does not apply to records with {', '.join(required)}.")
        names = {name: name for name in required} | dict(named)
        taken = set(map(fold_name, names.values()))
        return cls({name: name for name in optional if fold_name(name) not in taken} | names, list(names))

    def values_in(self, record: Any) -> dict[str, Any]:
        """Return the record's values by their fields' default names, with None for an absent optional one."""
        if not isinstance(record, Record):
            needed = ", ".join(self.names[name] for name in self.required)
            raise BadRecord(f"this is not a record with {needed}.")
        for name in self.required:
            if fold_name(self.names[name]) not in record:
                alternative = ", or name a whole conversation with --messages" if name == "context" else ""
                raise BadRecord(
                    f"there is no {self.names[name]}. The fields are:{fields_shown(record.written)}"
                    f"Name the right one with --{name}{alternative}."
                )
        return {name: record.get(fold_name(field)) for name, field in self.names.items()}


def ratings_in(value: Any, field: str) -> list[float]:
    """Return the ratings in a number or a list of numbers. `field` is the field's name, for errors."""
    given = structure_in(value, of_numbers=True)
    # None in a list means that a rater skipped this item.
    by_rater = given if isinstance(given, list) else [given]
    numbers = [number_of(rating) for rating in by_rater if rating is not None]
    if not numbers or None in numbers:
        raise BadRecord(f"the {field} must be a number, or a list of numbers, not {shown(given)}.")
    return [number for number in numbers if number is not None]
