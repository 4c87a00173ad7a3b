"""What the routes share: the base of request bodies, and the form of an error."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

MAX_BODY_BYTES = 32 * 10**6
MAX_NAME_CHARACTERS = 1000

Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]


class RequestBody(BaseModel):
    """Refuses an unknown key, since a misspelt option would otherwise be ignored."""

    model_config = ConfigDict(extra="forbid", strict=True)


class LabelUpdate(RequestBody):
    """A new label for the post that the page shows."""

    key: Name = Field(description="The post's `key`.")
    label: Name | None = Field(description="null removes the label.")
    previous_label: Name | None = Field(description="The label that the page showed. If it has changed since: 409.")


class ErrorResponse(BaseModel):
    """The cause of a refusal."""

    detail: str


_DESCRIPTION_BY_STATUS = {
    400: "The body cannot be decoded.",
    401: "The token is missing or wrong.",
    403: "The Host or Origin header is refused.",
    404: "There is no such post or job.",
    409: "The request assumes a state that does not hold. Nothing was changed.",
    422: "The request is invalid.",
    429: "Too much work is waiting.",
    503: "A file cannot be read or written.",
}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    **{status: {"model": ErrorResponse, "description": text} for status, text in _DESCRIPTION_BY_STATUS.items()},
    413: {"description": "The body is over the size limit.", "content": {"text/plain": {}}},
}
