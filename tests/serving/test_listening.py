"""Where `serve` listens. These refusals come before any model is opened."""

import socket

from fsdpqlora.cli import main


def test_another_host_needs_a_key(monkeypatch, capsys):
    monkeypatch.delenv("FSDPQLORA_API_KEY", raising=False)
    assert main(["serve", "no-run", "--host=0.0.0.0", "--port=0"]) == 2
    assert "Set FSDPQLORA_API_KEY" in capsys.readouterr().err


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "no-run", f"--port={taken.getsockname()[1]}"]) == 2
    assert "cannot be listened on" in capsys.readouterr().err
