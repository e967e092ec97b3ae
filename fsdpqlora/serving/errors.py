"""Defines an error in the form that OpenAI's clients expect."""

import json
from typing import Any

from starlette.responses import Response

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else {})


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # `JSONResponse` would fail on half of a surrogate pair, which an error may quote.
    return Response(json.dumps(body), status, headers, media_type="application/json")
