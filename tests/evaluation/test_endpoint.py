"""`eval --endpoint` against a scripted server: what it sends, and to whom."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fsdpqlora.cli import main
from fsdpqlora.evaluation import endpoint
from tests.support import commands, toys
from tests.support.reading import said


def answering(path, body):
    if path.endswith("/models"):
        return 200, {"data": [{"id": "only"}]}
    asked = body["messages"][-1]["content"]
    choice = {
        "message": {"content": f"<think>Hm</think>{asked.upper()}"},
        "finish_reason": "length" if asked == "c" else "stop",
    }
    return 200, {"choices": [choice]}


@pytest.fixture
def serve():
    servers = []

    def start(script, **headers):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
                server.requests.append((self.path, self.headers.get("Authorization"), body))
                status, reply = script(self.path, body)
                self.send_response_only(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_POST = do_GET

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setenv("FSDPQLORA_API_KEY", "secret")
    monkeypatch.setenv("OPENAI_API_KEY", "another service's")
    rows = [{"messages": said(*"aAbB")}, {"question": "c", "answer": "x"}, {"question": "d"}]
    return {"dataset": toys.write_jsonl(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "out", "batch_size": 1}


@pytest.mark.parametrize("form", ["{}", "{}/v1/", "{}/v1/chat/completions"])
@pytest.mark.quick("{}")
def test_each_turn_is_asked_and_scored(serve, as_json, flags, form):
    server = serve(answering)
    found = as_json("eval", endpoint=form.format(server.url), **flags)
    assert (found["rows"], found["exact_match"], found["stopped"], found["loss"]) == (4, 2 / 3, 0.75, None)
    asked = {"model": "only", "temperature": 0, "max_tokens": 256 + 1024, "messages": said(*"aAb")}
    assert server.requests[2] == ("/v1/chat/completions", "Bearer secret", asked)
    assert toys.read_jsonl(Path(found["answers"]))[0]["reasoning"] == "Hm"
    assert "secret" not in "".join(path.read_text() for path in flags["output_dir"].iterdir())


def test_the_key_follows_no_redirect_and_no_proxy(serve, flags, monkeypatch, capsys):
    other = serve(answering)
    server = serve(lambda *_: (302, {}), Location=f"{other.url}/v1/models")
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "")
    assert main(["eval", *commands.as_flags(endpoint=server.url, **flags)]) == 2
    assert "redirects to" in capsys.readouterr().err
    assert len(server.requests) == 1 and not other.requests


def test_a_busy_server_is_asked_again(serve, as_json, flags, monkeypatch):
    monkeypatch.setattr(endpoint, "RETRY_SECONDS", (0.01, 0.01))
    server = serve(lambda *request: answering(*request) if len(server.requests) % 3 == 0 else (429, {}))
    assert as_json("eval", endpoint=server.url, **flags)["exact_match"] == 2 / 3


@pytest.mark.parametrize(
    ("reply", "more", "words"),
    [
        ((401, {"error": "not secret"}), {}, "not FSDPQLORA_API_KEY"),
        ((200, {"data": [{"id": "a"}, {"id": "b"}]}), {}, "serves a, b. Pass --endpoint_model"),
        ((200, {"choices": []}), {"endpoint_model": "a"}, "does not answer as OpenAI's API does"),
        ((200, "a page"), {}, "does not answer with a JSON object"),
        (None, {"before": True}, "--before is for a run"),
        (None, {"endpoint": "ftp://127.0.0.1"}, "not an HTTP address"),
        (None, {"endpoint": "http://me:secret@127.0.0.1"}, "takes no user, password"),
    ],
    ids=str,
)
def test_a_failure_is_named_without_the_key(serve, flags, capsys, reply, more, words):
    server = serve(lambda *_: reply)
    assert main(["eval", *commands.as_flags(**{"endpoint": server.url} | flags | more)]) == 2
    message = capsys.readouterr().err
    assert words in message and "secret" not in message


def test_a_refused_prompt_is_a_miss_and_reasoning_that_the_template_opened_is_not_the_answer(serve, as_json, flags):
    def script(path, body):
        asked = body["messages"][-1]["content"]
        return (400, {}) if asked == "b" else (200, {"choices": [{"message": {"content": "Hm</think>\n\nA"}}]})

    found = as_json("eval", endpoint=serve(script).url, endpoint_model="a", **flags)
    assert [row["answer"] for row in toys.read_jsonl(Path(found["answers"]))] == ["A", "", "A", "A"]
    assert found["exact_match"] == 1 / 3


@pytest.mark.parametrize(("reasoning", "context"), [(900, 4096), (0, 512)], ids=["thinking", "short context"])
def test_the_default_limit_suits_a_server_that_reasons_and_one_with_a_short_context(
    serve, as_json, flags, reasoning, context
):
    def script(path, body):
        if body["max_tokens"] > context:  # as vLLM refuses a limit that its context cannot hold
            return 400, {}
        if body["max_tokens"] <= reasoning:
            return 200, {"choices": [{"message": {"reasoning_content": "Hm"}, "finish_reason": "length"}]}
        return answering(path, body)

    assert as_json("eval", endpoint=serve(script).url, endpoint_model="a", **flags)["exact_match"] == 2 / 3
