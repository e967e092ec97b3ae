"""`serve` as a process, with OpenAI's own client."""

import json
import signal
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil
import pytest

import fsdpqlora
from tests.generation.support import SOUNDS
from tests.serving.support import serving
from tests.support import toys
from tests.support.reading import said
from tests.support.templates import tokenizer_with

pytestmark = pytest.mark.slow
ENDLESS = {"model": "run", "prompt": "zz", "temperature": 0, "extra_body": {"repetition_penalty": 0.01}}


@pytest.fixture(scope="module")
def server(sounds):
    with serving(sounds, batch_size=8) as started:
        yield started


def ask(client, text, **options):
    return client.chat.completions.create(model="run", messages=said(text), **{"temperature": 0} | options)


def raw(server, path, body=None, **headers):
    content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(server.url.removesuffix("/v1") + path, content, headers)
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def wait_for_requests(server, count):
    deadline = time.monotonic() + 20
    while raw(server, "/health")[1]["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.gpu_check
def test_chats_and_completions_whole_and_streamed(server):
    client = server.client()
    assert [model.id for model in client.models.list()] == ["run"] == [client.models.retrieve("run").id]
    whole = ask(client, "a big dog")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Woof 22", "stop")
    prompt = "### User:\na big dog\n\n### Assistant:\n"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (1 + len(prompt), 8)
    *chunks, last = ask(client, "a big dog", stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *"Woof 22", None]
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("stop", whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32
    cut = client.completions.create(model="run", prompt=prompt, temperature=0, max_tokens=3).choices[0]
    assert (cut.text, cut.finish_reason) == ("Woo", "length")
    spaced, tokens = (client.completions.create(model="run", prompt=each, max_tokens=1) for each in ("a ", [[5, 6]]))
    assert (spaced.usage.prompt_tokens, tokens.usage.prompt_tokens) == (3, 2)
    streamed = client.completions.create(model="run", prompt=[prompt], temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == "Woof 22"


@pytest.mark.parametrize(("stop", "text"), [("f 2", "Woo"), (["22", "oof!"], "Woof "), ("22!", "Woof 22"), ("W", "")])
def test_a_stop_string_is_never_sent(server, stop, text):
    client = server.client()
    assert ask(client, "a big dog", stop=stop).choices[0].message.content == text
    chunks = ask(client, "a big dog", stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


BAD = [
    (b"{", None),
    (b"[]", None),
    (b"[" * 10**5, None),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', None),
    (b" " * 2**21, None),
    ({}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": said("x" * 200)}, "messages"),
    ({"messages": said("q"), "max_tokens": 200}, "messages"),
    ({"messages": said(*"qa")}, "messages"),
    ({"messages": [{"role": "user"}]}, None),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, None),
    ({"messages": said("q"), "chat_template_kwargs": {"chat_template": "x"}}, None),
    *(
        ({"messages": said("q"), name: value}, name)
        for name, value in {
            "n": 2,
            "logprobs": True,
            "temperature": float("nan"),
            "max_tokens": 0,
            "stop": [""],
            "stream": "yes",
            "tool_choice": "required",
            "tools": [{"type": "function", "function": {}}],
            "response_format": {"type": "json_object"},
            "frequency_penalty": 1,
            "unheard_of": 1,
        }.items()
    ),
]


def test_what_cannot_be_done_gets_openais_form_of_error(server):
    for body, param in BAD:
        status, reply = raw(server, "/v1/chat/completions", body)
        assert (status, reply["error"]["type"], reply["error"]["param"]) == (400, "invalid_request_error", param), reply
    for prompt in ([258], [-1], ["a", "b"], [], 3):
        assert raw(server, "/v1/completions", {"prompt": prompt})[1]["error"]["param"] == "prompt"
    assert [raw(server, path)[0] for path in ("/v1/embeddings", "/v1/completions", "/v1/models/x")] == [404, 405, 404]
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(server.client(), "x" * 200)
    assert refusal.value.code == "context_length_exceeded"
    neutral = {"n": 1, "logprobs": False, "frequency_penalty": 0.0, "user": "u", "seed": None, "stop": ""}
    assert ask(server.client(), "cat", **neutral).choices[0].message.content == "Meow 1"


def test_pages_of_other_sites_are_refused(server):
    for headers in ({"Origin": "http://site.example"}, {"Host": "site.example"}, {"Sec-Fetch-Site": "cross-site"}):
        assert raw(server, "/v1/models", **headers)[0] == 403
    assert raw(server, "/v1/models", Host="localhost:1")[0] == 200


def post_and_hold(server, body):
    """Returns the open socket of a request whose response nobody reads."""
    address = urlsplit(server.url)
    connection = socket.create_connection((address.hostname, address.port))
    content = json.dumps(body)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
    )
    return connection


@pytest.mark.parametrize(
    "flags", [{}, {"world_size": 2, "sharding_strategy": "full_shard", "device": "cpu"}], ids=["one", "sharded"]
)
def test_32_clients_get_their_own_answers_among_others_that_leave_or_err_and_sigterm_ends_all(sounds, flags):
    with serving(sounds, batch_size=8, **flags) as server:
        client = server.client()

        def answer(number):
            options = {"temperature": 1 + number % 3, "seed": number} if number % 2 else {}
            text, streams = [*SOUNDS, f"{number} cats"][number % 5], number % 4 < 2
            reply = ask(client, text, max_tokens=5 + number, stream=streams, **options)
            if streams:
                return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
            return reply.choices[0].message.content

        def disturb(number):
            with post_and_hold(server, {"prompt": "zz", "repetition_penalty": 0.01, "stream": number % 2 == 0}):
                time.sleep(number / 100)
            return raw(server, "/v1/chat/completions", BAD[number][0])[0]

        alone = list(map(answer, range(32)))
        with ThreadPoolExecutor(48) as pool:
            statuses, together = pool.map(disturb, range(16)), pool.map(answer, range(32))
            assert (list(together), list(statuses)) == (alone, [400] * 16)
        assert len(set(alone)) > 12
        wait_for_requests(server, 0)
        followers = psutil.Process(server.process.pid).children()
        assert len(followers) == flags.get("world_size", 1) - 1
        server.process.send_signal(signal.SIGTERM)
        assert (server.process.wait(20), server.process.stdout.read()) == (0, "")
        assert not any(follower.is_running() for follower in followers)


def test_a_full_queue_gets_429_until_a_client_leaves_and_a_key_is_needed(train, tmp_path):
    base = toys.write_model(tmp_path / "base", max_position_embeddings=2**15)
    endless = {"prompt": "zz", "temperature": 0, "repetition_penalty": 0.01, "max_tokens": 30000}
    run = train(model_name=base, **toys.ONE_STEP).folder
    with serving(run, batch_size=1, max_queue=1) as server:
        running = post_and_hold(server, endless | {"prompt": [5]})
        waiting = post_and_hold(server, endless | {"stream": True})
        wait_for_requests(server, 2)
        with pytest.raises(openai.RateLimitError):
            server.client().completions.create(model="run", prompt="a", max_tokens=1)
        waiting.close()
        running.close()
        wait_for_requests(server, 0)
        assert (
            server.client(timeout=10).completions.create(model="run", prompt="a", max_tokens=1).usage.completion_tokens
            == 1
        )
        stream = server.client().completions.create(**ENDLESS, max_tokens=30000, stream=True)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
        assert server.process.wait(20) == 0
    with serving(run, key="secret") as server:
        assert raw(server, "/health")[0] == 200 and server.client("secret").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client("other").models.list()


TOOL = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"n": {"type": "integer"}}}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"n": 3}}}


def test_reasoning_and_tool_calls_go_round_and_eval_scores_the_server(ranks, as_json, tmp_path):
    base = toys.write_model(tmp_path / "base", vocab_size=320, max_position_embeddings=1024)
    tokenizer_with("qwen3").save_pretrained(base)
    calling = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [CALL]}
    answering = {"role": "assistant", "reasoning_content": "So.", "content": "Four"}
    row = {"messages": [*said("Go"), calling, {"role": "tool", "content": "4"}, answering], "tools": [TOOL]}
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [row])
    flags = {"train_type": "full", "template_tokens": "none", "max_steps": 150, "lr": 2e-3, "precision": "fp32"}
    config = fsdpqlora.Config(model_name=base, dataset=data, output_dir=tmp_path / "run", device=toys.DEVICE, **flags)
    ranks.call(1, fsdpqlora.train, config)
    with serving(tmp_path / "run") as server:
        client = server.client()
        whole = ask(client, "Go", tools=[TOOL]).choices[0]
        with client.chat.completions.stream(model="run", messages=said("Go"), tools=[TOOL], temperature=0) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in (whole, streamed):
            (call,) = choice.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"n": 3})
            assert (choice.finish_reason, choice.message.content or "", choice.message.reasoning) == (
                "tool_calls",
                "",
                "Hm.",
            )
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "4"}
        messages = [*said("Go"), whole.message, result]
        last = client.chat.completions.create(model="run", messages=messages, tools=[TOOL], temperature=0).choices[0]
        assert (last.message.content, last.message.reasoning_content, last.finish_reason) == ("Four", "So.", "stop")
        found = as_json("eval", tmp_path / "run", endpoint=server.url, dataset=data, device=toys.DEVICE)
        assert (found["rows"], found["exact_match"], found["endpoint"]["exact_match"]) == (2, 1, 1)


def test_eval_scores_a_server_as_it_scores_its_run(server, sounds, as_json, tmp_path):
    flags = {"endpoint": server.url, "dataset": sounds.parent / "test.csv", "max_new_tokens": 12}
    beside = as_json("eval", sounds, device=toys.DEVICE, **flags)
    assert beside["endpoint"] == {name: beside[name] for name in beside["endpoint"]} | {"loss": None}
    rows = toys.read_jsonl(Path(beside["answers"]))
    assert [row["answer"] for row in rows[:5]] == [row["answer"] for row in rows[5:]]
    alone = as_json("eval", prompt_column="animal", completion_column="sound", output_dir=tmp_path, **flags)
    assert (alone["exact_match"], alone["endpoint"]) == (0.8, beside["endpoint"])
