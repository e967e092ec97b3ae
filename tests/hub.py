"""A stand-in for the Hugging Face hub on this machine: it serves one folder, and one gated model."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

REVISIONS = {"main": "c" * 40, "v2": "d" * 40}


@contextmanager
def serve(folder):
    """Yields the hub's address and the list of files that were downloaded."""
    files, downloaded = {path.name: path.read_bytes() for path in folder.iterdir()}, []

    def answer(method, path):
        name = path.rpartition("/")[2]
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
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{etag(name)}"'}, files[name]

    def etag(name):
        return hashlib.sha1(files[name]).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.command, urlsplit(self.path).path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloaded
        server.shutdown()
