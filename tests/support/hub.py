"""Stand-ins for the Hugging Face hub on this machine: one takes pushes, one serves a folder and a gated model."""

import base64
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api

REVISIONS = {"main": "c" * 40, "v2": "d" * 40}


@contextmanager
def accept_pushes(token):
    """Yields the hub's address and its state: the repositories that were made, their files, and whether it is down."""
    state = {"made": [], "files": {}, "down": False, "read_only": False}

    def answer(path, body):
        if path == "/api/repos/create":
            state["made"].append(made := json.loads(body))
            return {"url": f"{address}/{made['organization'] or 'org'}/{made['name']}"}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        if "/commit/" in path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            state["files"] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            return {"commitUrl": f"{address}/org/mine/commit/{'e' * 40}", "commitOid": "e" * 40}
        return {"id": "org/mine", "private": True, "siblings": [{"rfilename": name} for name in state["files"]]}

    class Handler(Quiet):
        def do_POST(self):
            body, given = self.rfile.read(int(self.headers["Content-Length"] or 0)), self.headers["Authorization"]
            status = 418 if state["down"] else 200 if given == f"Bearer {token}" else 401
            if status == 200 and state["read_only"] and (self.command == "POST" or self.path.endswith("write")):
                status = 403
            content = answer(urlsplit(self.path).path, body) if status == 200 else {"error": f"No, {given}"}
            self.reply(status, {"Content-Type": "application/json"}, json.dumps(content).encode())

        do_GET = do_POST

    with running(Handler) as address:
        yield address, state


class Quiet(BaseHTTPRequestHandler):
    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


@contextmanager
def running(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()  # or its thread would spin on the closed socket, and slow every later test


@contextmanager
def client_of(address, cache):
    """Points this process's hub client at a stand-in."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", address)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # which would keep an earlier address
        yield


@contextmanager
def serve(folder, failing=None, seconds_per_file=0):
    """Yields the hub's address and the list of files that were downloaded. `failing` has statuses by parts of paths."""
    files, downloaded = {path.name: path.read_bytes() for path in folder.iterdir()}, []

    def answer(method, path):
        name = path.rpartition("/")[2]
        for part, status in (failing or {}).items():
            if part in path:
                return status, {"X-Error-Message": "Enable access to gated repositories in the token's settings"}, b""
        if "/org/gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if "/org/toy" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        asked = re.search("/(?:resolve|tree|revision)/([^/]+)", path)
        revision = asked[1] if asked else "main"
        if (commit := REVISIONS.get(revision, revision)) not in REVISIONS.values():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if path.endswith(f"/tree/{revision}"):
            tree = [
                {"type": "file", "path": file, "size": len(data), "oid": etag(file)} for file, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/") and "/tree/" not in path:
            return (
                200,
                {},
                json.dumps({"id": "org/toy", "sha": commit, "siblings": [{"rfilename": f} for f in files]}).encode(),
            )
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        downloaded.extend([name] * (method == "GET"))
        time.sleep(seconds_per_file if method == "GET" else 0)
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{etag(name)}"'}, files[name]

    def etag(name):
        return hashlib.sha1(files[name]).hexdigest()

    class Handler(Quiet):
        def do_GET(self):
            self.reply(*answer(self.command, urlsplit(self.path).path))

        do_HEAD = do_GET

    with running(Handler) as address:
        yield address, downloaded
