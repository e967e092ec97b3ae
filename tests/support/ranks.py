"""Real ranks that stay alive between tests, since importing torch and transformers costs more than a toy run."""

import io
import multiprocessing
import os
import tempfile
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fsdpqlora import UserError
from fsdpqlora.errors import Stopped
from scripts.checks.find_shared_backend import as_own_machine, backend_names
from tests.support.toys import DEVICE

# Forked from one process that has done the imports. CUDA would not survive that.
PROCESSES = multiprocessing.get_context("forkserver" if DEVICE == "cpu" else "spawn")
multiprocessing.set_forkserver_preload(["tests.support.preloaded"])


class Ranks:
    def __init__(self):
        self._workers = []
        self.output = ""  # what all ranks printed during the last call

    def call(self, size, function, *arguments):
        """Runs the function on `size` ranks of one process group, and returns each rank's result."""
        sharing = DEVICE == "cuda" and size > torch.cuda.device_count()
        if sharing and not os.environ.get("SHARE_GPU"):  # which names the backend to share it through
            pytest.skip(f"needs {size} GPUs")
        while len(self._workers) < size:
            ours, theirs = multiprocessing.Pipe()
            process = PROCESSES.Process(target=_serve, args=(theirs,), daemon=True)
            with chdir(Path(__file__).parents[2]):  # where the fork server finds `tests`
                process.start()
            theirs.close()
            self._workers.append((process, ours))
        pipes = [pipe for _, pipe in self._workers[:size]]
        with tempfile.TemporaryDirectory() as meeting:
            for rank, pipe in enumerate(pipes):
                environment = os.environ | (as_own_machine(rank) if sharing else {})
                pipe.send((rank, size, meeting, os.getcwd(), environment, function, arguments))
            replies = self._collect(pipes)
        results = [replies[pipe][0] for pipe in pipes]
        self.output = "".join(replies[pipe][1] for pipe in pipes)
        if isinstance(results[0], UserError | Stopped):
            assert all(str(result) == str(results[0]) for result in results)
            raise results[0]
        return results

    def _collect(self, pipes):
        replies = {}
        try:
            while len(replies) < len(pipes):
                for pipe in wait([pipe for pipe in pipes if pipe not in replies]):
                    replies[pipe] = pipe.recv()
                    if isinstance(replies[pipe][0], RuntimeError):
                        raise replies[pipe][0]
        except BaseException:
            self.close()  # the others may be stuck in a collective
            raise
        return replies

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []


def _serve(pipe):
    torch.set_num_threads(1)
    while True:
        rank, size, meeting, directory, environment, function, arguments = pipe.recv()
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        backend = backend_names(os.environ.get("SHARE_GPU", "nccl"))
        dist.init_process_group(backend, f"file://{meeting}/store", rank=rank, world_size=size)
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            try:
                result = function(*arguments)
            except (UserError, Stopped) as error:
                result = error
            except Exception:
                pipe.send((RuntimeError(f"rank {rank}: {traceback.format_exc()}"), ""))
                continue
        dist.destroy_process_group()
        pipe.send((result, output.getvalue()))
