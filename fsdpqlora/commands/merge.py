"""`fsdpqlora merge`: a run's result as a plain transformers model, computed a tensor at a time."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from ..atomic import sync
from ..card import SIGNATURE, write_merged_card
from ..console import Progress, console, log
from ..devices import claim_device
from ..errors import UserError, writing
from ..heap import tune_heap
from ..limits import GIB
from ..model.merge import Merged
from ..model.model_format import write_model
from ..model.quantize import check_quantizer, quantizer_of
from ..model.skeleton import build_skeleton
from ..run_folder import RESULT_FILES
from ..saved import Saved

STAGE = ".merging"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def main(
    run_dir: str,
    output_dir: str,
    base: str,
    dtype: str | None,
    overwrite: bool,
    model_name: str | None,
    device: str,
    trust_remote_code: bool,
) -> None:
    with console(speaks=True, verbose=False):
        target, place = Path(output_dir).expanduser().resolve(), claim_device(device, 0)
        _check_target(target, overwrite)
        saved = Saved.open(run_dir, model_name, trust_remote_code)
        blueprint, pretrained = saved.blueprint, saved.blueprint.pretrained
        if pretrained.files.folder.resolve() == target:
            raise UserError(f"{target} is the base model of this run. Give another --output_dir.")
        if base == "dequantized":
            check_quantizer(blueprint.config, place)
            quantizer = quantizer_of(blueprint.config)
            if quantizer and quantizer.depends_on_device and place.type != saved.record["device"]:
                log.warning(f"The quantizer finds slightly other codes on a {place.type} than it did in the run.")
        tune_heap(pretrained.width)
        wanted = getattr(torch, DTYPES.get(dtype, dtype)) if dtype else blueprint.precision.compute
        outline = saved.outline()
        skeleton = build_skeleton(outline.architecture, wanted, "eager", trust_remote_code)
        weights, merged = dict(skeleton.named_parameters()), Merged(blueprint, outline, base == "dequantized", place)
        _check_room(target, size := sum(weight.nbytes for weight in weights.values()))
        with (
            writing(f"{target} cannot be written"),
            _staged(target) as folder,
            Progress("Merging", size) as progress,
        ):

            def read(name: str) -> Tensor:
                progress.advance(weights[name].nbytes if name in weights else 0)
                return merged.read(name, weights[name].dtype if name in weights else None)

            write_model(folder, skeleton, read, pretrained.files, saved.end_tokens)
            pretrained.tokenizer.save_pretrained(folder)
            write_merged_card(folder, saved.record, base)
        log.info(f"The model is in {output_dir}: {size / GIB:,.2f} GiB in {str(wanted).removeprefix('torch.')}")


def _check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and {path.name for path in target.iterdir()} <= {STAGE}):
        return
    card = target / "README.md"
    if not (card.is_file() and SIGNATURE.encode() in card.read_bytes()) or (target / "run.json").exists():
        raise UserError(f"{target} exists and is not empty. Give another --output_dir.")
    if not overwrite:
        raise UserError(f"{target} already holds a merged model. Give another --output_dir, or --overwrite.")


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """Inside the target, which may be a mount point. Without its config.json, a half-replaced model does not load."""
    shutil.rmtree(stage := target / STAGE, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        for path in stage.iterdir():
            sync(path)
        for pattern in ("config.json", "chat_template.jinja", *RESULT_FILES):
            for path in target.glob(pattern):
                path.unlink()
        for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
            shutil.rmtree(target / path.name, ignore_errors=True)
            path.replace(target / path.name)
        sync(target)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _check_room(target: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(next(path for path in (target, *target.parents) if path.exists())).free):
        raise UserError(
            f"The model needs {math.ceil(size / GIB):,} GiB, and {target} has {free / GIB:,.1f} free. "
            "Give an --output_dir on another disk."
        )
