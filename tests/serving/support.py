"""Runs the real `fsdpqlora serve`."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import openai

from tests.support import commands, toys


@dataclass
class Server:
    process: subprocess.Popen
    url: str

    def client(self, key="none", **options):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, **options)


@contextmanager
def serving(run, key=None, **flags):
    flags = {"port": 0, "device": toys.DEVICE} | flags
    command = [sys.executable, "-m", "fsdpqlora", "serve", run, *commands.as_flags(**flags)]
    environment = os.environ | {"FSDPQLORA_API_KEY": key or ""}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            lines = []
            for line in process.stdout:
                lines.append(line)
                if found := re.search(r"at (http://\S+),", line):
                    break
            assert found, "".join(lines)
            yield Server(process, found[1])
        finally:
            process.kill()
