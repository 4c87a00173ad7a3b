"""Who may call the server: the checks of the Host and Origin headers, and of the token."""

import hashlib
import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stancelab.errors import StanceError

TOKEN_VARIABLE = "STANCELAB_TOKEN"
_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~-]{16,256}")
# Any port, since an SSH tunnel may forward another.
_LOOPBACK_HOST_PATTERN = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def resolve_token(address: str, user_token: str | None) -> str | None:
    """Return the token of a server on this IP address: the user's, or a new one. On loopback there need be none."""
    if user_token and not _TOKEN_PATTERN.fullmatch(user_token):
        raise StanceError(f"{TOKEN_VARIABLE} must be 16 to 256 letters, digits or any of . _ ~ -")
    if user_token or ipaddress.ip_address(address).is_loopback:
        return user_token or None
    return secrets.token_urlsafe(24)


def _create_error_response(status_code: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": message}, status_code, headers)


@dataclass
class AccessMiddleware:
    """Refuses a request before its body is read, and restricts what a browser does with every response."""

    app: ASGIApp
    token: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        response = self._intercept_request(Request(scope)) if scope["type"] == "http" else None
        await (response or self.app)(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return the response to a request that must not reach the application."""
        host = request.headers.get("host", "").lower()
        # A web page can point its own domain at 127.0.0.1. It cannot get a token that way.
        if not self.token and not _LOOPBACK_HOST_PATTERN.fullmatch(host):
            return _create_error_response(
                403, f"The Host header must be localhost or a loopback address, got {host[:80]!r}."
            )
        origin = request.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return _create_error_response(403, f"The Origin header must be this server, got {origin[:80]!r}.")
        return self._authenticate(request, self.token) if self.token else None

    def _authenticate(self, request: Request, token: str) -> Response | None:
        def matches_token(candidate: str) -> bool:
            return secrets.compare_digest(candidate.encode(errors="replace"), token.encode())

        # Browsers send a host's cookies to all its ports, so each token has a cookie of its own.
        cookie_name = f"stancelab-{hashlib.sha256(token.encode()).hexdigest()[:8]}"
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and matches_token(credentials):
            return None
        if request.method == "GET" and matches_token(request.query_params.get("token", "")):
            # The redirect takes the token out of the address bar.
            response = RedirectResponse("/review" if request.scope["path"] == "/review" else "/", 303)
            response.set_cookie(cookie_name, token, httponly=True, samesite="lax")
            return response
        if matches_token(request.cookies.get(cookie_name, "")):
            return None
        message = "Open the address that the server printed, or send its token as `Authorization: Bearer TOKEN`."
        return _create_error_response(401, message, {"WWW-Authenticate": "Bearer"})
