"""Guards the folder that `merge` writes: it replaces only the files of an earlier merge."""

import math
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsdpqlora.errors import UserError, short_list
from fsdpqlora.runs.own_files import SIGNATURE, own_code, own_files
from fsdpqlora.system.atomic import move_files, staging_folder, sync_folder, write_json
from fsdpqlora.system.files import names_in, read_json
from fsdpqlora.system.resources import GIB

MERGE_STAGE = ".merging"
LISTING = ".merged.json"
OF_THE_FIRST_RELEASE = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|README\.md|chat_template\.jinja|tokenizer\.json"
    r"|((generation|tokenizer|processor|preprocessor)_)?config\.json"
)


def check_target(target: Path, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and {path.name for path in target.iterdir()} <= {MERGE_STAGE}):
        return
    card = target / "README.md"
    is_ours = (target / LISTING).is_file() or (card.is_file() and SIGNATURE.encode() in card.read_bytes())
    if not is_ours or (target / "run.json").exists():
        raise UserError(f"{target} exists and is not empty.", "Pass another --output_dir.")
    if not overwrite:
        raise UserError(f"{target} already holds a merged model.", "Pass another --output_dir, or --overwrite.")


@contextmanager
def replacing_merge(target: Path) -> Iterator[Path]:
    """Yields an empty folder inside `target`, which may be a mount point, and then moves its files in.

    config.json goes first and comes last, so a half-replaced model does not load.
    """
    with staging_folder(target / MERGE_STAGE) as stage:
        yield stage
        names = names_in(stage)
        earlier = _earlier_files(target)
        if taken := [name for name in names if (target / name).exists() and target / name not in earlier]:
            raise UserError(f"{target} holds {short_list(taken)}, which no merge wrote.", "Pass another --output_dir.")
        sync_folder(stage)
        write_json(target / LISTING, {"files": sorted({*names, *(str(path.relative_to(target)) for path in earlier)})})
        for path in sorted(earlier, key=lambda path: path.name != "config.json"):
            path.unlink()
        move_files(sorted(names, key=lambda name: name == "config.json"), stage, target)
        write_json(target / LISTING, {"files": names})


def _earlier_files(target: Path) -> list[Path]:
    """Returns the files of an earlier merge. The first release kept no list, so its files are known by their names."""
    if (target / LISTING).exists():
        return own_files(target, read_json(target / LISTING))
    return [
        path for path in target.iterdir() if OF_THE_FIRST_RELEASE.fullmatch(path.name) or path.name in own_code(target)
    ]


def check_disk_space(target: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(next(path for path in (target, *target.parents) if path.exists())).free):
        raise UserError(
            f"The model needs {math.ceil(needed / GIB):,} GiB, and {target} has {free / GIB:,.1f} free.",
            "Pass an --output_dir on another disk.",
        )
