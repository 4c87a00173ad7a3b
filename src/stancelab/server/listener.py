"""The server's socket, and uvicorn on it."""

import ipaddress
import socket
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from stancelab.errors import StanceError

_SHUTDOWN_TIMEOUT_SECONDS = 3
_KEEP_ALIVE_SECONDS = 75


def open_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 takes any free port."""
    if not 0 <= port <= 65535:
        raise StanceError(f"--port must be between 0 and 65535, got {port}.")
    try:
        server_socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StanceError(f"Cannot listen on {host}, port {port}: {reason}. Set another --port or --host.") from error
    # asyncio sets this only on sockets that it made. Without it, each response waits 40 ms for an acknowledgement.
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return server_socket


def format_url(address: str, port: int, path: str, token: str | None) -> str:
    """Return the URL of a page for a server on this IP address."""
    host = f"[{address}]" if ":" in address else address
    if ipaddress.ip_address(address).is_unspecified:
        host = socket.gethostname()
    query = f"?token={token}" if token else ""
    return f"http://{host}:{port}{path}{query}"


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server that logs only errors: its access log would hold tokens and search terms."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def run_server(app: FastAPI, server_socket: socket.socket) -> None:
    """Serve until Ctrl-C, which is the normal way to stop."""
    with suppress(KeyboardInterrupt):
        create_server(app).run([server_socket])
