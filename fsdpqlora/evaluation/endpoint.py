"""Asks a server that speaks OpenAI's API. Its key goes only to the address that was typed."""

import json
import time
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from fsdpqlora.data.readers.rows import Row
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.system.api_key import API_KEY, read_api_key

TIMEOUT_SECONDS = 3600  # a request may wait behind many others
BUSY = (429, 502, 503, 504)
RETRY_SECONDS = (1, 2, 4, 8, 16, 30, 60)
SHOWN_CHARACTERS = 300


class BadRequest(UserError):
    """The server refuses this request, as when it is too long, and may take others."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        return None


class Endpoint:
    def __init__(self, typed: str) -> None:
        self.url = _base_url(typed)
        key = read_api_key()
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        # A proxy could read the key in a plain HTTP request.
        proxies = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
        self._opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler(proxies))

    def only_model(self) -> str:
        listed = self.ask("models").get("data")
        names = [str(each.get("id")) for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        if len(names) != 1:
            raise UserError(f"{self.url} serves {short_list(names) or 'no model'}.", "Pass --endpoint_model.")
        return names[0]

    def ask(self, path: str, body: Row | None = None) -> Row:
        url = f"{self.url}/{path}"
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), self._headers)
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                    reply = json.load(response)
            except HTTPError as error:
                if error.code not in BUSY or not (seconds := next(waits, None)):
                    raise _refusal(url, error) from None
                time.sleep(seconds)
                continue
            except (OSError, HTTPException) as error:
                cause = f"{url} does not answer ({getattr(error, 'reason', error)})."
                raise UserError(cause, "Check that the server is running.", is_transient=True) from None
            except ValueError:
                reply = None
            if not isinstance(reply, dict):
                raise UserError(f"{url} does not answer with a JSON object.", "Pass the address of OpenAI's API.")
            return reply


def _base_url(typed: str) -> str:
    """Takes a host, a base URL as OpenAI's client does, or the URL of one of its routes."""
    try:
        parts = urlsplit(typed.strip() if "://" in typed else f"http://{typed.strip()}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError("--endpoint is not an HTTP address.", "Pass one such as http://127.0.0.1:8080/v1.")
    if "@" in parts.netloc or parts.query:  # the address is written into the report
        raise UserError("--endpoint takes no user, password or query.", f"Put a key into {API_KEY}.")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/models")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


def _refusal(url: str, error: HTTPError) -> UserError:
    if error.code < 400:
        return UserError(f"{url} redirects to {error.headers.get('Location')}.", "If you trust that address, pass it.")
    said = " ".join(error.read(2**16).decode(errors="replace").split())
    said = said.replace(read_api_key() or API_KEY, API_KEY)[:SHOWN_CHARACTERS]
    fix = f"Set {API_KEY} to its key." if error.code == 401 else None
    kind = BadRequest if error.code in (400, 413) else UserError
    return kind(f"{url} answers with status {error.code}: {said}", fix, is_transient=error.code in BUSY)
