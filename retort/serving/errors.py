"""Error responses, in the form that OpenAI's clients understand."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from retort_core.errors import UserError


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": str(status)}}


def error_response(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    # `json.dumps` escapes non-ASCII characters, so a message that quotes invalid Unicode can still be sent.
    return Response(json.dumps(error_body(status, message)), status, headers, "application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(UserError)
    async def bad_value(_: Request, error: UserError) -> Response:
        return error_response(400, str(error))

    @app.exception_handler(RequestValidationError)
    async def bad_field(_: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        return error_response(400, f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}")

    @app.exception_handler(Exception)
    async def unexpected(_: Request, __: Exception) -> Response:
        return error_response(500, "The server failed. Its log says why.")
