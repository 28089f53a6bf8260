"""The web application, and the socket and server that it runs on."""

import socket
from collections.abc import Sequence

import uvicorn
from fastapi import APIRouter, FastAPI

from retort.serving.errors import add_error_handlers
from retort.serving.guard import Guard, is_loopback
from retort_core.errors import UserError

MAX_CONNECTIONS = 512
_SHUTDOWN_SECONDS = 5  # after Ctrl-C, unfinished replies get this long


def create_app(routers: Sequence[APIRouter], token: str | None) -> FastAPI:
    """Return an application with these routes, behind the checks of `Guard`."""
    app = FastAPI(openapi_url=None)  # disables /docs, which would load scripts from another site
    app.add_middleware(Guard, token=token)
    add_error_handlers(app)
    for router in routers:
        app.include_router(router)
    return app


def listen(host: str, port: int, token: str | None) -> socket.socket:
    """Open the server's socket. Any host but a loopback one requires `token`, the clients' API key."""
    if token is None and not is_loopback(host):
        raise UserError(
            f"With --host {host}, other machines could use the models and read their training text. Choose a "
            "secret for your clients to send, and put it in RETORT_SERVE_TOKEN."
        )
    if token is not None and not (token.isascii() and token.isprintable() and " " not in token):
        raise UserError("The token must be ASCII without spaces, because clients send it in an HTTP header.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    # Connections inherit this option, which sends each streamed token without waiting for more data.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Answer requests until the process is interrupted."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_level="warning",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    uvicorn.Server(config).run([listener])
