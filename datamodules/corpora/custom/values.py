"""Text and lists, from a JSON value or from a cell that holds one in print."""

import ast
import json
import re
import warnings
from typing import Any

from retort_core.json_values import is_too_deep

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # NUL, and halves of surrogate pairs
_STRING = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_ITEM_END = re.compile(rf"""(?:{_STRING}|[}}\]])(\s+(?=['"{{\[.]))?""")
_LIST_START = re.compile(r"""\s*\[\s*(['"{\[]|\]\s*$)""")


class BadRecord(Exception):
    """What is wrong with a record; the caller knows its file and line."""


def text_of(value: Any) -> str:
    if isinstance(value, str):
        if ("\0" in value or not value.isascii()) and (found := _NOT_TEXT.search(value)):
            raise BadRecord(f"the escape \\u{ord(found[0]):04x} is no character of text")
        return value
    if value is None:
        return ""
    if type(value) is int:  # exporters write a reply such as 42, or an id, as a number
        return str(value)
    raise BadRecord(f"expected text, not {shown(value)}")


def shown(value: Any) -> str:
    return json.dumps(value, default=str)[:40]


def list_in(value: Any) -> list[Any] | None:
    """The value if it is a list, or the list that it spells as JSON, Python or NumPy prints one."""
    if not isinstance(value, str) or not _LIST_START.match(value):
        return value if isinstance(value, list) else None
    # NumPy prints no commas, and Python would join the texts.
    with_commas = _ITEM_END.sub(lambda end: end[0] + "," * bool(end[2]), value.strip())
    for parse, text in ((json.loads, value), (ast.literal_eval, with_commas)):
        try:
            with warnings.catch_warnings(action="ignore"):
                items = parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        return items if isinstance(items, list) and not is_too_deep(items) else None
    return None


def has_words(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_words, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(map(str.isalpha, value))
