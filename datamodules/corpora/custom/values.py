"""Text, lists, ids and flags, from a JSON value or from a cell that holds one in print."""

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
_PRINTED_START = re.compile(r"""\s*+(\[\s*+(['"{\[]|\]\s*+$)|\{\s*+['"])""")
# A string always matches, closed or not, so no stretch of text is scanned twice.
_PYTHON_TOKEN = re.compile(
    r"""("(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[}\]]|\w++\(?|\s++|,\s*+dtype=\w++\))(\s++(?=['"{\[\w.]))?""",
    re.DOTALL,
)
_AS_JSON = {"None": "null", "nan": "null", "True": "true", "False": "false", "array(": ""}
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_FIELDS_SHOWN = 30

Fields = dict[Any, Any]  # a record, in which `get(None)` stands for a field that it lacks

_short = reprlib.Repr()
_short.maxstring, _short.maxlist, _short.maxdict, _short.maxlevel = 50, 2, 6, 2


class BadRecord(Exception):
    """What is wrong with a record; the caller knows its file and line."""


def text_of(value: Any) -> str:
    """Return a value as text, which may still need to be `repaired`."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for an empty cell
        return ""
    if type(value) is int:  # exporters write a reply such as 42 as a number
        return str(value)
    if isinstance(value, bytes):  # some writers of Parquet do not mark text as such
        with suppress(UnicodeDecodeError):
            return text_of(value.decode())
    raise BadRecord(f"expected text, not {shown(value)}")


def repaired(text: str) -> str:
    """Return the text without NULs and halves of surrogate pairs, such as an emoji that was cut short."""
    return _NOT_TEXT.sub("", text) if "\0" in text or not text.isascii() else text


def id_of(value: Any) -> str:
    """The same for 7, 7.0 and "7.0", since a column of numbers with a gap is saved as floats."""
    if value is None or value != value:
        return ""
    text = str(value).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def number_of(value: Any) -> float | None:
    """True and false count as 1 and 0. None for anything else that is no finite number."""
    text = unicodedata.normalize("NFKC", str(value)).strip().lower()
    try:
        number = _FLAGS[text] if text in _FLAGS else float(text.replace(",", "."))
    except ValueError:
        return None
    return number if number - number == 0 else None


def shown(value: Any) -> str:
    return _short.repr(value)


def fields_shown(record: Fields) -> str:
    """A line for each field, with a sample."""
    fields = list(record.items())
    lines = [f"  {shown(name)[1:-1]}: {shown(value)}\n" for name, value in fields[:_FIELDS_SHOWN]]
    return "".join(["\n", *lines, "  ...\n" * (len(fields) > _FIELDS_SHOWN)])


def structure_in(value: Any, of_numbers: bool = False) -> Any:
    """The list or object that a text spells, as JSON, Python or NumPy prints one. Otherwise the value.

    Unless a list `of_numbers` is expected, `[1, 2]` is text.
    """
    if not isinstance(value, str) or not (of_numbers or _PRINTED_START.match(value)):
        return value
    for as_json in (str, _python_as_json):
        with suppress(ValueError, SyntaxError, RecursionError):
            parsed = json.loads(as_json(value))
            return value if is_too_deep(parsed) else parsed
    return value


def list_in(value: Any) -> list[Any] | None:
    return items if isinstance(items := structure_in(value), list) else None


def has_words(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_words, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def _python_as_json(text: str) -> str:
    def respelt(match: re.Match[str]) -> str:
        token, comma = match[1], "," * bool(match[2])  # NumPy prints no commas
        if token[0] in "'\"":
            return json.dumps(ast.literal_eval(token)) + comma
        return ("" if token[0] == "," or token.isspace() else _AS_JSON.get(token, token)) + comma

    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        return _PYTHON_TOKEN.sub(respelt, text)
