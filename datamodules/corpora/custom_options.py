"""The settings of `data=custom`."""

from dataclasses import dataclass, fields

from datamodules.corpora.faults import language_code
from retort_core.errors import require


@dataclass
class CustomOptions:
    """Column names also serve as the keys of JSON objects."""

    language: str = "en"
    respond_as: str | None = None  # only this speaker's turns are responses
    dialogue_column: str = "dialogue_id"
    text_column: str = "text"
    speaker_column: str = "speaker"
    turn_column: str = "turn"
    context_column: str = "context"
    response_column: str = "response"
    messages_key: str = "messages"
    persona_key: str | None = None  # of a text or a list of texts that opens the dialogue

    def __post_init__(self) -> None:
        self.language = language_code(self.language)
        if self.respond_as is not None:
            require(bool(self.respond_as.strip()), "data.respond_as", "blank", "a speaker's name or null")
        for field in fields(self):
            if field.name.endswith(("_column", "_key")) and getattr(self, field.name) is not None:
                require(bool(getattr(self, field.name).strip()), f"data.{field.name}", "blank", "a name")
        for first, second in (("dialogue_column", "text_column"), ("context_column", "response_column")):
            name = getattr(self, second)
            require(name != getattr(self, first), f"data.{second}", name, f"different from data.{first}")
