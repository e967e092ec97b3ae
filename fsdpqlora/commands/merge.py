"""`fsdpqlora merge` writes a run's result as a transformers model, one tensor at a time, or as a GGUF file."""

import re
import shlex
from pathlib import Path

import torch

from fsdpqlora.config.flags import Config
from fsdpqlora.data.chat.chat_template import own_template
from fsdpqlora.data.encode import Encoder
from fsdpqlora.distributed.devices import claim_device
from fsdpqlora.errors import UserError, explaining_write_errors
from fsdpqlora.export.gguf import LlamaCpp
from fsdpqlora.export.hf_tokenizer import SAMPLE
from fsdpqlora.export.merge_folder import check_disk_space, check_target, replacing_merge
from fsdpqlora.export.merged_model import Merge
from fsdpqlora.export.modelfile import asked, modelfile
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.system.files import read_json
from fsdpqlora.system.logging import console, log
from fsdpqlora.system.resources import GIB
from fsdpqlora.weights.stop_tokens import stop_tokens

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
GGUF_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def main(
    run_dir: str,
    output_dir: str | None,
    gguf: str | None,
    quantize: str | None,
    base: str | None,
    dtype: str | None,
    overwrite: bool,
    model_name: str | None,
    device: str,
    trust_remote_code: bool,
) -> None:
    with console(is_main=True, verbose=False):
        if gguf and quantize:
            raise UserError("--gguf and --quantize are two ways to write the model.", "Pass one.")
        llama_cpp = LlamaCpp.find(gguf) if gguf else None
        source = _named_after(run_dir)
        shown = Path(output_dir or f"{source}-{'gguf' if gguf else quantize or 'merged'}")
        target = shown.expanduser().resolve()
        torch_device = claim_device(device, 0)
        check_target(target, overwrite)
        run = TrainedRun.open(run_dir, model_name, trust_remote_code)
        files = run.spec.pretrained.files
        if files.folder.resolve() == target:
            raise UserError(f"{target} is the base model of this run.", "Pass another --output_dir.")
        if llama_cpp:
            llama_cpp.check_it_converts(read_json(files.folder / "config.json").get("architectures"))
        target_dtype = getattr(torch, DTYPES.get(dtype, dtype)) if dtype else run.spec.precision.compute
        # Weights that were NF4 values would be rounded back to them, and lose what the adapter added.
        base = base or ("original" if quantize else "dequantized")
        merge = Merge(run, base, target_dtype, bool(quantize), torch_device)
        check_disk_space(target, llama_cpp.bytes_needed(merge.disk_bytes) if llama_cpp else merge.disk_bytes)
        name = re.sub(r"[^\w.-]+", "-", source.name).strip(".-") or "model"
        file_name = f"{name}-{(gguf or '').upper()}.gguf"
        with explaining_write_errors(f"{target} cannot be written"), replacing_merge(target) as folder:
            if llama_cpp:
                (folder / name).mkdir()
                merge.write(folder / name)
                llama_cpp.write(folder / name, folder / file_name, name, GGUF_TYPES[target_dtype])
                _finish_gguf(folder / file_name, run, llama_cpp)
            else:
                merge.write(folder)
        if llama_cpp:
            size = (target / file_name).stat().st_size
            log.info(
                f"The model is {shown / file_name}: {size / GIB:,.2f} GiB. Run it with either of:\n"
                f"  {shlex.join(['llama-server', '-m', str(shown / file_name)])}\n"
                f"  {shlex.join(['ollama', 'create', name.lower(), '-f', str(shown / 'Modelfile')])}"
            )
        else:
            stored = quantize or str(target_dtype).removeprefix("torch.")
            log.info(f"The model is in {shown}: {merge.disk_bytes / GIB:,.2f} GiB in {stored}")


def _named_after(run_dir: str) -> Path:
    """Returns the path that a default folder's name begins with: beside the run, even for its best/ or a checkpoint."""
    folder = Path(run_dir).expanduser()
    if not folder.is_dir():  # on the hub
        return Path("output", folder.name)
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    above = [parent for parent in folder.resolve().parents[:2] if (parent / "run.json").exists()]
    return Path(f"{above[0]}-{folder.name}") if above else folder


def _finish_gguf(file: Path, run: TrainedRun, llama_cpp: LlamaCpp) -> None:
    pretrained = run.spec.pretrained
    tokenizer = pretrained.tokenizer
    encoder = Encoder(Config(), tokenizer, 0, 0)
    template = encoder.template if own_template(tokenizer) or run.record["has_own_template"] else None
    ends = stop_tokens(run.end_tokens, pretrained.files)
    sample = asked(template, SAMPLE) if template else SAMPLE
    in_the_sample = tokenizer(sample, add_special_tokens=False)["input_ids"]
    needed = {*run.end_tokens, *pretrained.added_ids, *in_the_sample} & set(encoder.added_tokens.values())
    llama_cpp.compare_tokens(file, tokenizer, sample, sorted(needed))
    start = tokenizer.decode(encoder.tokenizing.start)
    text = modelfile(file.name, template, start, tokenizer.convert_ids_to_tokens(ends))
    file.with_name("Modelfile").write_text(text, encoding="utf-8")
