"""stancelab serve: a model, a review or a coding task, in the browser and over HTTP."""

import argparse
import os
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

from stancelab.commands import options
from stancelab.errors import StanceError, create_missing_extra_error
from stancelab.utils.console import log
from stancelab.utils.filesystem import expand_user_path

_COLUMN_ROLES = ("text", "target", "id", "context", "parent")
_REVIEW_OPTIONS = ("corrections", "encoding", "sheet", *(f"{role}_column" for role in _COLUMN_ROLES))
_MODEL_OPTIONS = ("posts", "target", "labels", "codebook", "language", "trust", "url", *_REVIEW_OPTIONS)


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    """Add the command's parser to `subparsers`, and return it."""
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "serve",
        help="try a model, review its labels or code a sample, in the browser",
        description="Serve a model, with a page and an HTTP API, or a page in which a coder labels a sample.",
    )
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run's directory, a model directory, or zero-shot")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: 8000)")
    parser.add_argument("--host", default="127.0.0.1", help="any other than a loopback address gets a token")
    options.add_target_option(parser)
    options.add_label_options(parser)
    review_group = parser.add_argument_group("reviewing predictions")
    review_group.add_argument("--posts", metavar="FILE", help="the posts to review")
    review_group.add_argument(
        "--corrections", metavar="FILE", help=".csv, .tsv or .jsonl (default: corrections-POSTS.csv)"
    )
    coding_group = parser.add_argument_group("coding a sample, without RUN")
    coding_group.add_argument("--code", metavar="DIRECTORY", help="a directory that stancelab sample wrote")
    coding_group.add_argument("--coder", metavar="N", help="whose workbook to code, such as 1")
    options.add_language_option(parser)
    options.add_model_options(parser)
    options.add_file_options(parser, _COLUMN_ROLES)
    return parser


def _reject_options(arguments: argparse.Namespace, option_names: tuple[str, ...], reason: str) -> None:
    for name in option_names:
        if getattr(arguments, name):
            raise StanceError(f"--{name.replace('_', '-')} {reason}")


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if arguments.code and arguments.run:
        raise StanceError("--code takes no RUN, since a coder must not see a model's predictions.")
    if arguments.code:
        _reject_options(arguments, _MODEL_OPTIONS, "cannot be combined with --code, which reads all from the sample.")
        return
    _reject_options(arguments, ("coder",), "needs --code DIRECTORY.")
    if not arguments.run:
        raise StanceError("Name a RUN to serve, or a sample to code with --code DIRECTORY.")
    if not arguments.posts:
        _reject_options(arguments, _REVIEW_OPTIONS, "needs --posts FILE.")


def _open_app(arguments: argparse.Namespace, token: str | None) -> AbstractContextManager[Any]:
    if arguments.code:
        from stancelab.server.coding_app import open_coding_app

        return open_coding_app(expand_user_path(arguments.code), arguments.coder, token)
    from stancelab.server.model_app import ModelAppOptions, open_model_app

    app_options = ModelAppOptions(
        run=arguments.run,
        load_options=options.get_load_options(arguments),
        read_options=options.get_read_options(arguments),
        language=arguments.language,
        posts_path=expand_user_path(arguments.posts) if arguments.posts else None,
        corrections_path=expand_user_path(arguments.corrections) if arguments.corrections else None,
    )
    return open_model_app(app_options, token)


def run_command(arguments: argparse.Namespace) -> None:
    """Serve until Ctrl-C."""
    _validate_arguments(arguments)
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise create_missing_extra_error("stancelab serve", "serve")
    from stancelab.server.access import TOKEN_VARIABLE, resolve_token
    from stancelab.server.listener import format_url, open_socket, run_server

    # The socket comes first, so that a port in use is reported before the slow part.
    with open_socket(arguments.host, arguments.port) as server_socket:
        address, port = server_socket.getsockname()[:2]
        token = resolve_token(address, os.environ.get(TOKEN_VARIABLE))
        with _open_app(arguments, token) as app:
            url = format_url(address, port, "/review" if arguments.posts else "/", token)
            log.info("Open %s in a browser. Ctrl-C stops the server.", url)
            run_server(app, server_socket)
