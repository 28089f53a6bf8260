"""Reading a study's YAML file into pydantic models, with a plain message for each mistake.

A validator raises a ValueError whose text completes a sentence about the key, such as "must be a list".
"""

import reprlib
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from retort.config.values import Values, flatten
from retort_core.errors import UserError, suggestion

T = TypeVar("T")

_MERGE_TAG, _NULL_TAG = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads every scalar but null as a string, and refuses a repeated key.

    Plain YAML would read the ratio 1:3 as 63, and would silently keep the last of two rows with one name.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in (_MERGE_TAG, _NULL_TAG)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[Hashable]()
        for key, _ in node.value:
            if key.tag not in (self.DEFAULT_SCALAR_TAG, _MERGE_TAG):
                raise yaml.MarkedYAMLError(problem="this key is not a name", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            return yaml.load(stream, _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _mistake(expected: str, value: Any) -> str:
    shown = value.strip() if isinstance(value, str) else value and reprlib.repr(value)
    return f"must be {expected}, not {shown or 'empty'}."


def must_be(expected: str) -> WrapValidator:
    """Return an annotation that reports a failure of the validators before it as "must be `expected`"."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(_mistake(expected, value)) from error

    return WrapValidator(validate)


def one_of(choices: Collection[str]) -> AfterValidator:
    def validate(value: str) -> str:
        if value not in choices:
            raise ValueError(_mistake(f"one of {', '.join(choices)}", value) + suggestion(value, choices))
        return value

    return AfterValidator(validate)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def as_mapping(value: Any) -> Values:
    if not isinstance(value, dict | None):
        raise ValueError(_mistake("keys with values", value))
    return value or {}


def with_dotted_keys(value: Any) -> Values:
    settings: Values = {}
    for name, content in as_mapping(value).items():
        try:
            flat = flatten({name: content})
        except RecursionError as error:
            raise ValueError("contains itself.") from error
        if repeated := flat.keys() & settings.keys():
            raise ValueError(f"gives {min(repeated)} twice.")
        settings |= flat
    return settings


def _as_on_the_command_line(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return f"[{','.join(value)}]"
    return "null" if value in (None, "") else value


Text = Annotated[str, Field(pattern=r"\S"), must_be("one value")]
Count = Annotated[int, Field(ge=1), must_be("a whole number from 1")]
# A key that may be left out, but must not be blank. YAML reads a blank value as None, which `T | None` would
# accept. So the validator turns None into "", which `T` rejects.
Omittable = Annotated[T | None, BeforeValidator(lambda value: "" if value is None else value)]
# A list, which may be written as a single value.
OneOrMore = Annotated[list[T], BeforeValidator(_as_list)]
# A mapping from names that the user chooses, such as the names of the study's rows.
ByName = Annotated[dict[Text, T], BeforeValidator(as_mapping)]
# A mapping whose keys are config settings. Nested keys are flattened to dotted keys, such as `optim.lr`.
BySetting = Annotated[dict[str, T], BeforeValidator(with_dotted_keys)]
SettingValue = Annotated[
    Text, BeforeValidator(_as_on_the_command_line), must_be("one value or a list of values")
]


class Section(BaseModel):
    """A mapping in a study's file. Unknown keys are refused."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def known_keys(cls, content: Values) -> Collection[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, content: Any) -> Values:
        known = cls.known_keys(content := as_mapping(content))
        for key in content:
            if key not in known:
                advice = suggestion(key, known) or f" It takes {', '.join(known)}."
                raise ValueError(f"has no key `{key}`.{advice}")
        return content

    @classmethod
    def validated(cls, content: Any) -> Self:
        """Return the validated section, or raise a UserError that names the first mistake and its key."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "missing":
                raise UserError(
                    f"{_describe_location(first['loc'][:-1])} lacks `{first['loc'][-1]}`."
                ) from error
            raise UserError(f"{_describe_location(first['loc'])} {first['ctx']['error']}") from error


def _describe_location(location: Sequence[int | str]) -> str:
    """Describe pydantic's location of an error, as in "subset of claim 1"."""
    match location:
        case [*_, "[key]"]:
            return f"a name in {location[0]}"
        case ["claims", int(index), *keys]:
            section = [f"claim {index + 1}"]
        # A row is a named set of settings. An exhibit is an extra table or figure in the report.
        case ["rows" | "exhibits" as kind, name, *keys]:
            section = [f"the {kind.removesuffix('s')} {name}"]
        case _:
            section, keys = [], list(location)
    return " of ".join([*(key for key in reversed(keys) if isinstance(key, str)), *section]) or "the study"
