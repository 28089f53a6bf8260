"""The settings of `data=custom`."""

import io
import re
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from datamodules.corpora.faults import language_code
from retort_core.errors import UserError, require, require_choice

FORMATS = ("auto", "text", "json", "table", "parquet", "convai2", "parlai")


@dataclass
class CustomOptions:
    """Column names also serve as the keys of JSON objects."""

    language: str = "en"
    respond_as: str | None = None  # only this speaker's turns are responses
    dialogue_column: str = "dialogue_id"  # or several, with commas between
    text_column: str = "text"
    speaker_column: str = "speaker"
    turn_column: str = "turn"
    context_column: str = "context"
    response_column: str = "response"
    messages_key: str = "messages"
    persona_key: str | None = None  # of a text or a list of texts that opens the dialogue
    select: str | None = None  # a JMESPath expression that takes each record's place
    separator: str = "__eou__"  # between the turns in one text
    format: str = "auto"
    encoding: str | None = None  # for a file that is not in Unicode

    def __post_init__(self) -> None:
        self.language = language_code(self.language)
        self.format = self.format.lower()
        require_choice("data.format", self.format, FORMATS)
        require(bool(self.separator), "data.separator", "empty", "a text, tab or newline")
        if self.respond_as is not None:
            require(bool(self.respond_as.strip()), "data.respond_as", "blank", "a speaker's name or null")
        for field in fields(self):
            if field.name.endswith(("_column", "_key")) and getattr(self, field.name) is not None:
                require(bool(getattr(self, field.name).strip()), f"data.{field.name}", "blank", "a name")
        for first, second in (("dialogue_column", "text_column"), ("context_column", "response_column")):
            name = getattr(self, second)
            require(name != getattr(self, first), f"data.{second}", name, f"different from data.{first}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
            _ = self.selection
        except LookupError as error:
            raise UserError(f"data.encoding must be a name such as gbk, not {self.encoding}.") from error
        except JMESPathError as error:
            raise UserError(f"data.select must be a JMESPath expression. {error}") from error

    @cached_property
    def selection(self) -> Any:
        return None if self.select is None else jmespath.compile(self.select)

    @cached_property
    def between_turns(self) -> re.Pattern[str]:
        names = {"tab": "\t", r"\t": "\t", "newline": "\n", r"\n": "\n"}
        return re.compile(re.escape(names.get(self.separator.lower(), self.separator)), re.IGNORECASE)

    def is_set(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(CustomOptions, name))
