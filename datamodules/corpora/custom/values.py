"""Conversion of JSON values and table cells to text, lists, ids and numbers."""

import ast
import json
import re
import reprlib
import unicodedata
import warnings
from contextlib import suppress
from typing import Any

from retort_core.json_values import is_too_deep

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, and halves of surrogate pairs
_LIST_OR_OBJECT_START = re.compile(r"""\s*+(\[\s*+(['"{\[]|\]\s*+$)|\{\s*+['"])""")
# One token of a printed Python or NumPy value. A string's closing quote is optional, to avoid backtracking.
_PYTHON_TOKEN = re.compile(
    r"""("(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[}\]]|\w++\(?|\s++|,\s*+dtype=\w++\))(\s++(?=['"{\[\w.]))?""",
    re.DOTALL,
)
_AS_JSON = {"None": "null", "nan": "null", "True": "true", "False": "false", "array(": ""}
_BOOLEAN_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_FIELDS_SHOWN = 30

# A record. Its keys are typed Any so that callers can `get` an optional field whose name is None.
Fields = dict[Any, Any]

_short = reprlib.Repr()
_short.maxstring, _short.maxlist, _short.maxdict, _short.maxlevel = 50, 2, 6, 2


class BadRecord(Exception):
    """An error in a record. The caller adds the file and the line."""


def text_of(value: Any) -> str:
    """Return a value as text. Invalid characters are kept, and `repaired` removes them."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if type(value) is int:  # exporters write a reply such as 42 as a number
        return str(value)
    if isinstance(value, bytes):  # some Parquet writers store text as bytes
        with suppress(UnicodeDecodeError):
            return text_of(value.decode())
    raise BadRecord(f"expected text, not {shown(value)}")


def repaired(text: str) -> str:
    """Return the text without NULs and halves of surrogate pairs, such as an emoji that was cut short."""
    return _NOT_TEXT.sub("", text) if "\0" in text or not text.isascii() else text


def id_of(value: Any) -> str:
    """Return an id as text. 7.0 becomes "7", since an integer column with blanks is saved as floats."""
    if value is None or value != value:
        return ""
    text = str(value).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def number_of(value: Any) -> float | None:
    """Return a value as a finite number, or None. True and false count as 1 and 0."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    try:
        number = _BOOLEAN_WORDS[text] if text in _BOOLEAN_WORDS else float(text.replace(",", "."))
    except ValueError:
        return None
    return number if number - number == 0 else None  # rejects NaN and infinity


def shown(value: Any) -> str:
    """Return a short form of the value, for an error message."""
    return _short.repr(value)


def fields_shown(record: Fields) -> str:
    """Format a record for an error message: one line per field, with a sample of its value."""
    fields = list(record.items())
    lines = [f"  {shown(name)[1:-1]}: {shown(value)}\n" for name, value in fields[:_FIELDS_SHOWN]]
    if len(fields) > _FIELDS_SHOWN:
        lines.append("  ...\n")
    return "\n" + "".join(lines)


def structure_in(value: Any, of_numbers: bool = False) -> Any:
    """Parse a list or object that JSON, Python or NumPy wrote as a string. Return other values unchanged.

    `[1, 2]` stays text unless `of_numbers` is true.
    """
    if not isinstance(value, str) or not (of_numbers or _LIST_OR_OBJECT_START.match(value)):
        return value
    for as_json in (str, _python_as_json):
        with suppress(ValueError, SyntaxError, RecursionError):
            parsed = json.loads(as_json(value))
            return value if is_too_deep(parsed) else parsed
    return value


def list_in(value: Any) -> list[Any] | None:
    """Return the value as a list, parsing a list that is written as a string. Otherwise return None."""
    return items if isinstance(items := structure_in(value), list) else None


def has_words(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_words, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def _python_as_json(text: str) -> str:
    def token_as_json(match: re.Match[str]) -> str:
        token, comma = match[1], "," if match[2] else ""  # NumPy prints no commas
        if token[0] in "'\"":
            return json.dumps(ast.literal_eval(token)) + comma
        return ("" if token[0] == "," or token.isspace() else _AS_JSON.get(token, token)) + comma

    with warnings.catch_warnings(action="ignore"):  # Python warns about unknown escapes
        return _PYTHON_TOKEN.sub(token_as_json, text)
