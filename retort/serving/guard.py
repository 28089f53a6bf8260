"""The checks that every request passes first: who sent it, and how large it is.

A server on the loopback address can still be reached by any web page that the user opens. Such a page can
send a request directly, which the browser marks with the `Origin` and `Sec-Fetch-Site` headers. It can also
point its own domain name at this machine (DNS rebinding), which only the `Host` header reveals.
"""

import secrets
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retort.serving.errors import error_response

MAX_BODY_BYTES = 1_000_000
_TOO_LARGE = f"A request may have at most {MAX_BODY_BYTES:,} bytes."
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    """Return whether a host name or IP address can only mean this machine."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """ASGI middleware that refuses other sites' pages, requests without the token, and large bodies.

    Args:
        app: The application to protect.
        token: The secret that clients must send as their API key. If it is None, a request must be addressed
            to a loopback host, such as localhost. With a token, any host name is accepted, because another
            site's page does not know the token.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # the server is starting or stopping, and there is no request
            return await self.app(scope, receive, send)
        received_bytes = 0

        async def receive_within_limit() -> Message:
            """Count the body as it arrives, because a chunked request does not declare its length."""
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        responder = self.app
        try:
            self._check(scope["method"], scope["path"], Headers(scope=scope))
        except HTTPException as refusal:
            responder = error_response(refusal.status_code, refusal.detail, refusal.headers)
        await responder(scope, receive_within_limit, send_with_headers)

    def _check(self, method: str, path: str, headers: Headers) -> None:
        if self.token is None and not _is_addressed_to_loopback(headers):
            raise HTTPException(
                403, "This server answers only at localhost. To reach it by another name, give it a token."
            )
        # The chat page's files hold no data, so any site may link to them. The page then asks for the token.
        if method == "GET" and (path == "/" or path.startswith("/static/")):
            return
        if _is_from_another_site(headers):
            raise HTTPException(403, "This server refuses requests from other sites' pages.")
        if self.token is not None and not _has_token(headers, self.token):
            message = "The token is missing or wrong. Send the server's token as the API key."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and media_type != "application/json":
            raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")


def _is_addressed_to_loopback(headers: Headers) -> bool:
    try:
        return is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or "")
    except ValueError:  # the header is not a valid address
        return False


def _is_from_another_site(headers: Headers) -> bool:
    """Return whether a browser sent the request for a page that this server did not serve."""
    if "sec-fetch-site" in headers:  # "none" means that the user typed the address
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _has_token(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())
