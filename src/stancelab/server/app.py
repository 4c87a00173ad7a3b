"""The application that all modes share: access checks, errors, the health check and the static files."""

import json
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from stancelab import __version__
from stancelab.errors import ConflictError, NotFoundError, OverloadError, StanceError
from stancelab.server.access import AccessMiddleware
from stancelab.server.schemas import ERROR_RESPONSES, MAX_BODY_BYTES

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATUS_BY_ERROR = {
    ClientDisconnect: 400,
    NotFoundError: 404,
    ConflictError: 409,
    StanceError: 422,
    OverloadError: 429,
    OSError: 503,
}
_MAX_LISTED_ERRORS = 3


class AsciiJsonResponse(JSONResponse):
    """A response of ASCII-escaped JSON, which can encode the lone surrogate that a truncated post may end in."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


class Health(BaseModel):
    """The server answers only once its model or its sample is loaded."""

    status: str
    version: str


async def _handle_error(status_code: int, _: Request, error: Exception) -> Response:
    return AsciiJsonResponse({"detail": str(error)}, status_code)


async def _handle_validation_error(request: Request, error: Exception) -> Response:
    """Answer in one sentence, without the echo of the whole input that FastAPI would send."""
    assert isinstance(error, RequestValidationError)
    if isinstance(error.body, bytes) and "json" not in request.headers.get("content-type", ""):
        return AsciiJsonResponse({"detail": "Send JSON, with the header Content-Type: application/json."}, 422)
    messages = []
    for validation_error in error.errors()[:_MAX_LISTED_ERRORS]:
        location = ".".join(str(part)[:80] for part in validation_error["loc"][1:]) or validation_error["loc"][0]
        if validation_error["type"] == "json_invalid":
            location = f"body, character {location}"
        messages.append(f"{location}: {validation_error['msg']}")
    return AsciiJsonResponse({"detail": "; ".join(messages)}, 422)


def _create_file_endpoint(path: Path) -> Callable[[], Coroutine[Any, Any, Response]]:
    content = path.read_bytes()

    async def get_file() -> Response:
        return Response(content, media_type=_MEDIA_TYPES[path.suffix])

    return get_file


def create_app(routers: Sequence[APIRouter], pages: Mapping[str, str], token: str | None) -> FastAPI:
    """Return the application of `routers`, and of `pages`: the names of static HTML files by URL path."""
    app = FastAPI(
        title="stancelab",
        version=__version__,
        # These two pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redirect_slashes=False,
        max_body_size=MAX_BODY_BYTES,
        default_response_class=AsciiJsonResponse,
        responses=ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(AccessMiddleware, token=token)
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    for error_class, status_code in _STATUS_BY_ERROR.items():
        app.add_exception_handler(error_class, partial(_handle_error, status_code))

    @app.get("/health")
    async def get_health() -> Health:
        """Say that the server is ready."""
        return Health(status="ok", version=__version__)

    for router in routers:
        app.include_router(router)
    # Each file has a route of its own, so no part of a request becomes a path.
    asset_names = [path.name for path in _STATIC_DIRECTORY.iterdir() if path.suffix in _MEDIA_TYPES.keys() - {".html"}]
    for url_path, name in {**pages, **{f"/static/{name}": name for name in asset_names}}.items():
        app.add_api_route(url_path, _create_file_endpoint(_STATIC_DIRECTORY / name), include_in_schema=False)
    return app
