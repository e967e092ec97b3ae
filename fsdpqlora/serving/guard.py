"""Decides who may use the server: programs on this machine, or those that have the key. A web page may not."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from fsdpqlora.errors import UserError
from fsdpqlora.serving.errors import ApiError
from fsdpqlora.system.api_key import API_KEY


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Opens the port, before the model takes minutes to load."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not key and not _is_loopback(str(address[0])):
            raise UserError(
                f"On --host {host}, other machines could use the model.",
                f"Set {API_KEY} to a secret that clients must send as their API key.",
            )
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise UserError(f"{host}:{port} cannot be listened on ({error}).", "Pass another --host or --port.") from None


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, host: str) -> None:
        self._app = app
        self._key = key
        self._host = host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        # This server has no pages, so any page that a browser names is another site's.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(403, "Requests from web pages are refused.")
        if not self._key:  # a site can point its own name at this machine
            is_local = self._names_this_machine(headers.get("host", "localhost"))
            return None if is_local else ApiError(403, f"Without {API_KEY}, the Host header must name localhost.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._key.encode())
        if has_key or path == "/health":
            return None
        return ApiError(401, f"The API key is not the server's {API_KEY}.", "invalid_api_key")

    def _names_this_machine(self, header: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{header}").hostname or ""
            return name in ("localhost", self._host.lower()) or _is_loopback(name)
        return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
