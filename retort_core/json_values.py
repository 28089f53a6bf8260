"""Reading users' JSON files, with one value per line or with values that span lines, and writing a line."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from retort_core.errors import UserError

_VALUE_START = re.compile(r"[^\s,]")
_JSON_FILE_START = re.compile(r'[\s\[]*[\[{]\s*"')
# This is far deeper than any real data set is nested, and far below Python's recursion limit.
MAX_DEPTH = 100
# Some tools split lines at these Unicode characters, so `json_line` escapes them.
_LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def json_line(value: Any) -> str:
    """Return the value as one line of JSON Lines, without the line break."""
    return json.dumps(value, ensure_ascii=False).translate(_LINE_BREAK_ESCAPES)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [item for outer in nested for item in (outer.values() if isinstance(outer, dict) else outer)]
    return True


def starts_like_json(text: str) -> bool:
    """Return whether the text starts like JSON. Text such as `[laughs]` does not."""
    return bool(_JSON_FILE_START.match(text))


def json_values(
    lines: Iterable[str], name: str, holds_records: Callable[[list[Any]], bool]
) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each top-level value. `name` is the file's name, for error messages.

    If a value is an array and `holds_records(array)` is true, its items are yielded instead.
    """
    rest, is_first = iter(lines), True
    for number, line in enumerate(rest, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            if not is_first:
                raise _not_json(name, number, error) from error
            yield from _spanning_values("\n" * (number - 1) + "\n".join([line, *rest]), name, holds_records)
            return
        is_first = False
        if line.count("[") + line.count("{") > MAX_DEPTH:
            _refuse_if_too_deep(value, name, number)
        for record in value if isinstance(value, list) and holds_records(value) else [value]:
            yield number, record


def _spanning_values(
    text: str, name: str, holds_records: Callable[[list[Any]], bool]
) -> Iterator[tuple[int, Any]]:
    decoder, line, inside_array = json.JSONDecoder(), 1, False
    position = lines_counted_to = 0
    while start := _VALUE_START.search(text, position):
        position = start.start()
        line, lines_counted_to = line + text.count("\n", lines_counted_to, position), position
        if inside_array and text[position] == "]":
            inside_array, position = False, position + 1
            continue
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _not_json(name, getattr(error, "lineno", line), error) from error
        if not inside_array:
            _refuse_if_too_deep(value, name, line)
        if not inside_array and isinstance(value, list) and holds_records(value):
            inside_array, position = True, position + 1  # decode the items again, to get their line numbers
        else:
            position = end
            yield line, value


def _refuse_if_too_deep(value: Any, name: str, line: int) -> None:
    if is_too_deep(value):
        raise UserError(f"{name}, line {line}: this JSON is nested more than {MAX_DEPTH} levels deep.")


def _not_json(name: str, line: int, error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{name}, line {line}: not valid JSON at column {error.colno}: {error.msg}.")
    return UserError(f"{name}, line {line}: this JSON is nested too deeply or holds too long a number.")
