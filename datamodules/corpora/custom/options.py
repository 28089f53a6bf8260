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

FORMATS = ("auto", "text", "json", "table", "parquet", "arrow", "convai2", "parlai")
NO_COLUMN = "none"
ANY_SPEAKER = "any"

_PAUSE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(s|m|min|h|d)\s*", re.IGNORECASE)
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400}


@dataclass
class CustomOptions:
    """The options of `data=custom`. In JSON files, a "column" is a key of the objects.

    If a `*_column` setting is left at its default, the reader looks for a column with a commonly used name.
    To ignore an optional column, set it to the word `none`, which is not the same as `null`.
    """

    language: str = "en"
    # Only this speaker's turns are responses. If `any`, every speaker's turns are. If null, only the
    # assistant's turns are, provided that there is an assistant.
    respond_as: str | None = None
    dialogue_column: str = "dialogue_id"  # may be several names, separated by commas
    text_column: str = "text"
    speaker_column: str = "speaker"
    turn_column: str = "turn"  # the number that orders the messages of a dialogue
    time_column: str | None = None
    # Whether 03/04/2024 means 3 April. If null, the order is inferred from the other dates.
    day_first: bool | None = None
    pause: str | None = None  # the silence that starts a new dialogue, such as 6h
    id_column: str | None = None  # the id of a message in a reply tree
    parent_column: str | None = None  # the id of the message that this message answers
    context_column: str = "context"
    response_column: str = "response"
    # The column that says whether a response fits its context. Pairs with `0` or `false` there are left out.
    label_column: str | None = None
    messages_key: str = "messages"
    # The field with a persona or document, which the model reads before the utterances. If the record also
    # has a `system` field, the model reads that first.
    grounding_key: str | None = None
    select: str | None = None  # a JMESPath expression whose result replaces each record
    separator: str = "__eou__"  # separates the turns within a line or a field
    # What to do with preprocessing artifacts, such as _comma_: `refuse` raises an error, `keep` leaves
    # them in the text, and `clean` removes them (_comma_ becomes a comma).
    markers: str = "refuse"
    # If true, a table's quotation marks enclose cells, as in CSV. If false, they are ordinary text. If null,
    # they enclose cells, but a likely quoting mistake is an error.
    quotes: bool | None = None
    format: str = "auto"
    encoding: str | None = None  # for a file with no byte-order mark that is not in UTF-8
    # Dialogues with the same value in this column stay in one split. If null, the conversation id is used.
    group_column: str | None = None

    def __post_init__(self) -> None:
        self.language = language_code(self.language)
        self.format = self.format.lower()
        require_choice("data.format", self.format, FORMATS)
        require_choice("data.markers", self.markers, ("refuse", "keep", "clean"))
        require(self.pause is None or self.pause_seconds > 0, "data.pause", self.pause, "like 30m, 6h or 2d")
        require(bool(self.separator), "data.separator", "empty", "a marker, or the word tab or newline")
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
    def separator_pattern(self) -> re.Pattern[str]:
        names = {"tab": "\t", r"\t": "\t", "newline": "\n", r"\n": "\n"}
        return re.compile(re.escape(names.get(self.separator.lower(), self.separator)), re.IGNORECASE)

    @property
    def pause_seconds(self) -> float:
        pause = _PAUSE.fullmatch(self.pause or "")
        return float(pause[1]) * _SECONDS[pause[2].lower()] if pause else 0.0

    @property
    def settings_requiring_columns(self) -> list[str]:
        """The names of the settings for which `requires_column` is true."""
        names = (field.name for field in fields(self))
        return [name for name in names if name.endswith(("_column", "_key")) and self.requires_column(name)]

    def requires_column(self, name: str) -> bool:
        """Return whether the user named a column in this setting. The file must then have that column."""
        return self.is_set(name) and getattr(self, name) != NO_COLUMN

    def is_set(self, name: str) -> bool:
        """Return whether the setting differs from its default."""
        return bool(getattr(self, name) != getattr(CustomOptions, name))
