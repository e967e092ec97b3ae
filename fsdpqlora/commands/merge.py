"""`fsdpqlora merge` writes a run's result as a transformers model, one tensor at a time, or as a GGUF file.

With --adapter_only, it writes only the adapter as a GGUF file.
"""

import re
from pathlib import Path
from typing import NoReturn

import torch

from fsdpqlora.distributed.devices import claim_device
from fsdpqlora.errors import Stopped, UserError, explaining_write_errors
from fsdpqlora.export.gguf import AdapterConverter, LlamaCpp
from fsdpqlora.export.gguf_adapter.adapter import TrainedAdapter
from fsdpqlora.export.gguf_adapter.server_command import TEMPLATE_FILE, ServerCommand
from fsdpqlora.export.hf_tokenizer import SAMPLE, set_template
from fsdpqlora.export.merge_folder import MODELFILE, check_disk_space, check_target, replacing_merge, written_as
from fsdpqlora.export.merged_model import Merge
from fsdpqlora.export.modelfile import render_prompt
from fsdpqlora.export.projector import can_see, fit_tower_to_tiles, server_options
from fsdpqlora.export.serving import Serving
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.system.files import read_json
from fsdpqlora.system.logging import console, log
from fsdpqlora.system.resources import GIB
from fsdpqlora.system.signals import handling_stop_signals

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
GGUF_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def main(
    run_dir: str,
    output_dir: str | None,
    gguf: str | None,
    adapter_only: bool,
    quantize: str | None,
    base: str | None,
    dtype: str | None,
    overwrite: bool,
    model_name: str | None,
    device: str,
    trust_remote_code: bool,
    weight_cache: str | bool | None,
) -> None:
    with console(is_main=True, verbose=False), handling_stop_signals(_stop):
        if adapter_only:
            flags = {"quantize": quantize, "base": base, "dtype": dtype, "weight_cache": weight_cache}
            _refuse_unused(flags | {"device": None if device == "auto" else device})
            _write_adapter(run_dir, output_dir, gguf, overwrite, model_name, trust_remote_code)
            return
        if gguf and quantize:
            raise UserError("--gguf and --quantize are two ways to write the model.", "Pass only one of them.")
        llama_cpp = LlamaCpp.find(gguf) if gguf else None
        source = _output_prefix(run_dir)
        shown = Path(output_dir or f"{source}-{'gguf' if gguf else quantize or 'merged'}")
        target = shown.expanduser().resolve()
        torch_device = claim_device(device, 0)
        check_target(target, overwrite)
        # With --quantize, a dequantized base would round back to its NF4 values and lose the adapter's update.
        base = base or ("original" if quantize else "dequantized")
        if base == "original" and weight_cache is True:
            raise UserError("--weight_cache has no effect on a merge into the original weights.", "Leave it out.")
        weight_cache = False if base == "original" else weight_cache
        run = TrainedRun.open(run_dir, model_name, trust_remote_code, weight_cache=weight_cache)
        files = run.spec.pretrained.files
        _refuse_the_base(files.folder, target)
        architectures = read_json(files.folder / "config.json").get("architectures")
        if llama_cpp:
            llama_cpp.check_architecture(architectures)
        target_dtype = getattr(torch, DTYPES.get(dtype, dtype)) if dtype else run.spec.precision.compute
        merge = Merge(run, base, target_dtype, bool(quantize), torch_device, target)
        check_disk_space(target, llama_cpp.bytes_needed(merge.disk_bytes) if llama_cpp else merge.disk_bytes)
        name = _file_stem(source)
        file_name = f"{name}-{(gguf or '').upper()}.gguf"
        serving = Serving.of(run, architectures[0] if architectures else "", file_name) if llama_cpp else None
        projector = None
        with explaining_write_errors(f"{target} cannot be written"), replacing_merge(target, overwrite) as folder:
            if llama_cpp and serving:
                (folder / name).mkdir()
                merge.write(folder / name)
                if serving.template.source != run.spec.pretrained.tokenizer.chat_template:
                    set_template(folder / name, serving.template.source)
                projector = _write_projector(folder / name, run, llama_cpp, GGUF_TYPES[target_dtype])
                llama_cpp.write(folder / name, folder / file_name, name, GGUF_TYPES[target_dtype])
                _compare_tokens(folder / file_name, run, serving, llama_cpp)
                if serving.modelfile:
                    (folder / MODELFILE).write_text(serving.modelfile.text, encoding="utf-8")
            else:
                merge.write(folder)
        if serving:
            size = (target / file_name).stat().st_size
            for_images: list[object] = ["--mmproj", shown / projector] if projector else []
            if run.record.image_tokens and (processor := run.spec.pretrained.image_processor):
                for_images += server_options(processor)
            instructions = serving.instructions(
                shown / file_name, shown / written_as(target, MODELFILE), name, for_images
            )
            log.info(f"The model is {shown / file_name}: {size / GIB:,.2f} GiB. {instructions}")
        else:
            stored = quantize or str(target_dtype).removeprefix("torch.")
            log.info(f"The model is in {shown}: {merge.disk_bytes / GIB:,.2f} GiB in {stored}")


def _write_projector(model: Path, run: TrainedRun, llama_cpp: LlamaCpp, lossless: str) -> str | None:
    """Returns the name of the file, which it writes beside `model`. A run without images can do without it."""
    if not can_see(run):
        return None
    file = model.with_name(f"mmproj-{model.name}-{lossless.upper()}.gguf")
    try:
        fit_tower_to_tiles(model)
        llama_cpp.write_projector(model, file, model.name, lossless)
    except UserError as error:
        if run.record.image_tokens:
            raise
        log.warning(f"The GGUF file will not see images: {error}")
        file.unlink(missing_ok=True)
        return None
    return file.name


def _write_adapter(
    run_dir: str, output_dir: str | None, gguf: str | None, overwrite: bool, base: str | None, trust_remote_code: bool
) -> None:
    if not gguf:
        raise UserError("--adapter_only needs --gguf.", "Pass --gguf f16. For PEFT, a run's folder is the adapter.")
    converter = AdapterConverter.find(gguf)
    source = _output_prefix(run_dir)
    shown = Path(output_dir or f"{source}-lora-gguf").expanduser()
    target = shown.resolve()
    check_target(target, overwrite)
    adapter = TrainedAdapter.open(run_dir, base, trust_remote_code)
    _refuse_the_base(adapter.pretrained.files.folder, target)
    command = ServerCommand.of(adapter)
    check_disk_space(target, 2 * adapter.disk_bytes)
    name = _file_stem(source)
    file_name = f"{name}-{gguf.upper()}-LoRA.gguf"
    with explaining_write_errors(f"{target} cannot be written"), replacing_merge(target, overwrite) as folder:
        (folder / name).mkdir()
        adapter.write(folder / name)
        converter.write(folder / name, folder / file_name, len(adapter.saved.tensors))
        (folder / TEMPLATE_FILE).write_text(command.template, encoding="utf-8")
    size = (target / file_name).stat().st_size
    log.info(f"The adapter is {shown / file_name}: {size / 2**20:,.1f} MiB. {command.instructions(shown / file_name)}")


def _refuse_unused(flags: dict[str, object]) -> None:
    if given := [f"--{flag}" for flag, value in flags.items() if value is not None]:
        raise UserError(
            f"--adapter_only reads and merges no weights, so it has no use for {' or '.join(given)}.", "Leave that out."
        )


def _refuse_the_base(base: Path, target: Path) -> None:
    if base.resolve() == target:
        raise UserError(f"{target} is the base model of this run.", "Pass another --output_dir.")


def _file_stem(source: Path) -> str:
    return re.sub(r"[^\w.-]+", "-", source.name).strip(".-") or "model"


def _stop(number: int) -> NoReturn:
    raise Stopped("Stopped before the merge had finished. Run the same command again.")


def _output_prefix(run_dir: str) -> Path:
    """Returns the prefix of the default output folder. It lies beside the run, even for best/ or a checkpoint."""
    folder = Path(run_dir).expanduser()
    if not folder.is_dir():  # on the hub
        return Path("output", folder.name)
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    above = [parent for parent in folder.resolve().parents[:2] if (parent / "run.json").exists()]
    return Path(f"{above[0]}-{folder.name}") if above else folder


def _compare_tokens(file: Path, run: TrainedRun, serving: Serving, llama_cpp: LlamaCpp) -> None:
    pretrained = run.spec.pretrained
    tokenizer = pretrained.tokenizer
    sample = render_prompt(serving.template, SAMPLE)
    sample_ids = tokenizer(sample, add_special_tokens=False)["input_ids"]
    needed = {*run.end_tokens, *pretrained.added_ids, *sample_ids} & set(tokenizer.get_added_vocab().values())
    llama_cpp.compare_tokens(file, tokenizer, sample, sorted(needed))
