"""Pydantic base classes and constrained types for settings and saved records, and conversion of their errors."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from stancelab.errors import StanceError

Item = TypeVar("Item")

PositiveFiniteFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegativeFiniteFloat = Annotated[float, Field(ge=0, allow_inf_nan=False)]
UnitIntervalFloat = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
AutoOrBool = Literal["auto", True, False]


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


# A single value is accepted as a list of one.
NonEmptyList = Annotated[list[Item], Field(min_length=1), BeforeValidator(_wrap_in_list)]


class BaseSettings(BaseModel):
    """The base class of config sections: immutable, and rejecting unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)


class Record(BaseModel):
    """The schema of saved JSON. A field's stored key is its name, unless `create_field_alias` gives another.

    A field that was never set is not written.
    """

    model_config = ConfigDict(populate_by_name=True, frozen=True, defer_build=True)

    def to_json_dict(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return self.model_dump(by_alias=True, exclude_unset=True)


def create_field_alias(key: str) -> Any:
    """Return the annotation that saves a `Record`'s field under `key`."""
    return Field(alias=key)


def describe_schema_error(error: ValidationError) -> str:
    """Return the first stored key that does not match its schema, with the reason."""
    first_error = error.errors()[0]
    return f"{'.'.join(map(str, first_error['loc'])) or 'the top level'}: {first_error['msg']}"


def convert_validation_error(error: ValidationError, section: str = "") -> StanceError:
    """Convert the first failure in `error` to a one-line error that names the dotted config key under `section`."""
    first_error = error.errors()[0]
    cause = first_error.get("ctx", {}).get("error")
    if isinstance(cause, StanceError):
        return cause
    key_path = [section] if section else []
    key_path += map(str, first_error["loc"])
    key = ".".join(key_path)
    if first_error["type"] == "extra_forbidden":
        return StanceError(f"Unknown key {key!r} for the selected {key.partition('.')[0]}. --help lists its keys.")
    if first_error["type"].startswith("missing"):
        return StanceError(f"{key} is required. Set {key}=VALUE.")
    requirement = first_error["msg"].replace("Input should", "it should").removeprefix("Value error, ")
    return StanceError(f"{key}={str(first_error['input'])[:60]} is not valid: {requirement}.")
