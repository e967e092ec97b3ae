"""Drives llama.cpp's own converter, quantizer and tokenizer."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any

from fsdpqlora.data.readers.rows import shared_length
from fsdpqlora.errors import UserError, short_list, suggestion
from fsdpqlora.system.logging import log

CONVERTER = "convert_hf_to_gguf.py"
ADAPTER_CONVERTER = "convert_lora_to_gguf.py"
CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")  # the types that need no quantizer
IMATRIX_TYPES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "q2_k_s")
GGUF_HEADER = struct.Struct("<4sIQ")
CONVERTER_HINT = (
    "Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp` and `export LLAMA_CPP_DIR=$PWD/llama.cpp`."
)
PROGRAMS_HINT = (
    "Run `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or in $LLAMA_CPP_DIR "
    "`cmake -B build && cmake --build build -j -t llama-quantize llama-tokenize llama-server`."
)


@dataclass(frozen=True)
class LlamaCpp:
    kind: str  # the quantization type to write, in lower case, such as q4_k_m
    converter: Path
    quantizer: Path | None  # None if the converter writes that type itself
    tokenizer: Path | None

    @classmethod
    def find(cls, kind: str) -> "LlamaCpp":
        """Returns the programs that this type needs, or raises a UserError if any is missing."""
        kind = kind.lower()
        converter = _located(CONVERTER)
        quantizer = None if kind in CONVERTER_TYPES else _located("llama-quantize")
        missing = {} if converter else {CONVERTER: CONVERTER_HINT}
        if kind not in CONVERTER_TYPES and not quantizer:
            missing["llama-quantize"] = PROGRAMS_HINT
        if missing or not converter:
            raise UserError(
                f"--gguf {kind} needs llama.cpp's {' and '.join(missing)}, in LLAMA_CPP_DIR or on the PATH.",
                " ".join(missing.values()),
            )
        if quantizer:
            _check_type(kind, quantizer)
        if not (tokenizer := _located("llama-tokenize")):
            log.warning(
                f"Without llama-tokenize, the file's tokens will not be compared with the run's. {PROGRAMS_HINT}"
            )
        return cls(kind, converter, quantizer, tokenizer)

    def check_architecture(self, architectures: list[str] | None) -> None:
        fix = f"Install its dependencies into {sys.executable}, or get a full checkout: {CONVERTER_HINT}"
        stdout, stderr = _run([sys.executable, self.converter, "--print-supported-models"], fix)
        known = set(re.findall(r"- (\w+)", stdout + stderr))
        if known and architectures and architectures[0] not in known:
            raise UserError(f"{self.converter} does not know {architectures[0]}.", "Try a newer llama.cpp.")

    def bytes_needed(self, model_bytes: int) -> int:
        """Returns the peak disk use: the model plus its conversion, which is as large, or twice as large in f32."""
        return 3 * model_bytes if self.kind == "f32" else 2 * model_bytes

    def write(self, model: Path, file: Path, name: str, lossless: str) -> None:
        """Converts the folder `model` and then deletes it. `lossless` is the GGUF type of the model's dtype."""
        converted = file.with_name("unquantized.gguf") if self.quantizer else file
        log.info(f"Converting it with {self.converter}")
        outtype = lossless if self.quantizer else self.kind
        options = ["--outfile", converted, "--outtype", outtype, f"--model-name={name}"]
        _run([sys.executable, self.converter, model, *options], "A newer llama.cpp may convert it.")
        shutil.rmtree(model)
        if self.quantizer:
            log.info(f"Quantizing it to {self.kind.upper()}")
            _run([self.quantizer, converted, file, self.kind.upper()], "It may be older than the converter.")
            converted.unlink()

    def write_projector(self, model: Path, file: Path, name: str, lossless: str) -> None:
        """Converts the vision tower in the folder `model`. It stays unquantized, as it was in training."""
        log.info("Converting the vision tower")
        options = ["--mmproj", "--outfile", file, "--outtype", lossless, f"--model-name={name}"]
        _run([sys.executable, self.converter, model, *options], "A newer llama.cpp may convert it.")

    def compare_tokens(self, file: Path, tokenizer: Any, sample: str, needed: list[int]) -> None:
        """Refuses a file that splits a `needed` token, such as one that ends a turn, and warns of other differences."""
        if not self.tokenizer:
            return
        command = [self.tokenizer, "--model", file, "--ids", "--stdin", "--no-bos", "--no-escape", "--log-disable"]

        def tokens_of(text: str) -> list[int]:
            stdout, _ = _run(command, "It may be older than the converter.", text)
            return json.loads(stdout.splitlines()[-1])

        names = tokenizer.convert_ids_to_tokens(needed)
        found = tokens_of(" ".join(names)) if needed else []
        if lost := [name for name, token in zip(names, needed, strict=True) if token not in found]:
            raise UserError(f"llama.cpp does not read {short_list(lost)} as the run did.", "Try a newer llama.cpp.")
        ours = tokenizer(sample, add_special_tokens=False)["input_ids"]
        if (theirs := tokens_of(sample)) == ours:
            log.info(f"On a sample, the file gives the run's {len(ours)} tokens")
            return
        at = shared_length(ours, theirs)
        wanted, given = (tokenizer.convert_ids_to_tokens(ids[at : at + 3]) for ids in (ours, theirs))
        log.warning(f"llama.cpp reads a sample as {given} where the run read {wanted}. Check the file's answers.")


@dataclass(frozen=True)
class AdapterConverter:
    kind: str  # one of CONVERTER_TYPES
    script: Path

    @classmethod
    def find(cls, kind: str) -> "AdapterConverter":
        if kind.lower() not in CONVERTER_TYPES:
            raise UserError(
                f"An adapter cannot be {kind}. With --adapter_only, --gguf takes {', '.join(CONVERTER_TYPES)}.",
                "Pass --gguf f16. The base model's GGUF file may still be of any type.",
            )
        if not (script := _located(ADAPTER_CONVERTER)):
            raise UserError(
                f"--adapter_only needs llama.cpp's {ADAPTER_CONVERTER}, in LLAMA_CPP_DIR or on the PATH.",
                CONVERTER_HINT,
            )
        return cls(kind.lower(), script)

    def write(self, adapter: Path, file: Path, tensors: int) -> None:
        """Converts the folder `adapter`, which also holds the base model's config.json, and then deletes it."""
        log.info(f"Converting it with {self.script}")
        options = ["--base", adapter, "--outfile", file, "--outtype", self.kind]
        fix = "Try a newer llama.cpp, or leave out --adapter_only."
        _run([sys.executable, self.script, adapter, *options], fix)
        with file.open("rb") as stream:
            _magic, _version, written = GGUF_HEADER.unpack(stream.read(GGUF_HEADER.size))
        if written < tensors:  # it silently skips names that it takes for a vision tower's, for example
            raise UserError(f"{self.script.name} kept only {written} of the adapter's {tensors} tensors.", fix)
        shutil.rmtree(adapter)


def _located(name: str) -> Path | None:
    checkout = Path(os.environ.get("LLAMA_CPP_DIR", "")).expanduser()
    folders = [checkout / part for part in ("", "build/bin", "bin")] if os.environ.get("LLAMA_CPP_DIR") else []
    folders += map(Path, os.get_exec_path())
    return next((path.absolute() for folder in folders if (path := folder / name).is_file()), None)


def _check_type(kind: str, quantizer: Path) -> None:
    usage, _ = _run([quantizer, "--help"], PROGRAMS_HINT, success_text="allowed quantization types")
    known = [name.lower() for name in re.findall(r"\d+\s+or\s+(\w+)\s*:", usage)]
    if kind not in known:
        raise UserError(f"llama.cpp has no type {kind}.{suggestion(kind, known)}", f"--gguf takes {', '.join(known)}.")
    if kind in IMATRIX_TYPES:
        raise UserError(
            f"llama.cpp makes {kind} only with an importance matrix.",
            "Pass --gguf bf16, and give that file to llama-imatrix and then to llama-quantize.",
        )


def _run(command: list[Any], fix: str, stdin: str = "", success_text: str | None = None) -> tuple[str, str]:
    """Returns stdout and stderr. A non-zero exit status is an error unless stdout contains `success_text`."""
    name = Path(command[1] if command[0] == sys.executable else command[0]).name
    try:
        with _child(command) as process:
            stdout, stderr = process.communicate(stdin)
    except OSError as error:
        raise UserError(f"{name} cannot be started ({error.strerror}).", fix) from None
    if process.returncode and not (success_text and success_text in stdout):
        last = " ".join((stderr or stdout).strip().splitlines()[-2:])
        raise UserError(f"{name} failed with status {process.returncode}: {last}", fix)
    return stdout, stderr


@contextmanager
def _child(command: list[Any]) -> Iterator[subprocess.Popen[str]]:
    """Starts a child process that ends when the block exits, or when this process is killed.

    A shell waits on a pipe that closes however this process ends, and then kills the child.
    """
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, encoding="utf-8", errors="replace") as process:
        try:
            with subprocess.Popen(f"read -r _; kill -9 {process.pid}", shell=True, stdin=PIPE) as watcher:
                try:
                    yield process
                finally:
                    watcher.kill()
        finally:
            process.kill()
