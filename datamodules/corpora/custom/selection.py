"""Applying the JMESPath expression `data.select` to a record. Adds the functions to_list and alternate."""

import re
from itertools import zip_longest
from typing import Any

import jmespath
from jmespath import functions
from jmespath.exceptions import JMESPathError

from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.values import BadRecord, list_in


class _Functions(functions.Functions):
    @functions.signature({"types": []})
    def _func_to_list(self, value: Any) -> list[Any]:
        """Return the value as a list: parse a list that is written as a string, and wrap anything else."""
        return [value] if (items := list_in(value)) is None else items

    @functions.signature({"types": []}, {"types": []})
    def _func_alternate(self, user: Any, assistant: Any) -> list[dict[str, Any]]:
        """Interleave the user's and the assistant's lists of texts into a chat."""
        exchanges = zip_longest(self._func_to_list(user), self._func_to_list(assistant))
        return [
            {"role": role, "content": text}
            for exchange in exchanges
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        ]


_JMESPATH_OPTIONS = jmespath.Options(custom_functions=_Functions())


def names_in_select(options: CustomOptions) -> list[str]:
    """Return the possible column names in `data.select`, which help to recognise a table's header line."""
    return [quoted or word for quoted, word in re.findall(r'"([^"]+)"|(\w+)', options.select or "")]


def selected(options: CustomOptions, record: Any) -> Any:
    try:
        return options.selection.search(record, _JMESPATH_OPTIONS)
    except JMESPathError as error:
        raise BadRecord(f"data.select cannot be applied: {error}") from error
