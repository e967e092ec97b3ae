"""`fsdpqlora cache` lists, fills and removes the entries of our caches."""

import json
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.config.types import listed
from fsdpqlora.errors import Stopped, UserError, explaining_write_errors, suggestion
from fsdpqlora.system.cache_locks import is_in_use, remove_unless_in_use
from fsdpqlora.system.files import cache_folder, read_json_or_empty
from fsdpqlora.system.logging import console, visible
from fsdpqlora.system.resources import GIB
from fsdpqlora.system.signals import handling_stop_signals
from fsdpqlora.weights.cache.listing import MANIFEST

ACTIONS = ("list", "fill", "remove")
KINDS = ("weights", "tokens", "features", "rows")
# These may be the only copy of a dataset that was passed from Python, which `eval` reads again.
KEPT_BY_ALL = "rows"


class Listed(NamedTuple):
    name: str
    kind: str
    bytes: int
    written: str
    in_use: bool
    content: str
    path: str


def main(action: str | list[str], as_json: bool, **options: Any) -> None:
    flags = {flag: value for flag, value in options.items() if value is not None}
    action, *names = listed(action or "list")
    if action not in ACTIONS:
        raise UserError(f"{action} is not list, fill or remove.{suggestion(action, ACTIONS)}")
    if names and action != "remove":
        raise UserError(f"cache {action} takes no {names[0]}.", "To name a model, run: cache fill --model_name NAME")
    if action != "fill" and flags:
        raise UserError(f"--{next(iter(flags))} has no meaning for cache {action}.", "Leave it out.")
    removed = _remove(names) if action == "remove" else []
    if action == "fill":
        _fill(flags, as_json)
    entries = _entries()
    if as_json:
        print(json.dumps({"entries": [each._asdict() for each in entries], "removed": [each.name for each in removed]}))
    elif action == "remove":
        print(
            f"Removed {_count(removed)}."
            + "".join(visible(f"\n{each.name} is in use.") for each in entries if each.in_use)
        )
    else:
        print(visible(_table(entries)))


def _entries() -> list[Listed]:
    folders = (path for kind in KINDS for path in (cache_folder() / kind).glob("*"))
    return sorted((_describe(path) for path in folders if not path.is_symlink()), key=lambda each: -each.bytes)


def _describe(entry: Path) -> Listed:
    statuses = []
    for path in (entry, *entry.rglob("*")):
        with suppress(OSError):  # a run may be filling the entry
            statuses += [path.stat()] if path.is_file() and path.suffix != ".lock" else []
    written = datetime.fromtimestamp(max((each.st_mtime for each in statuses), default=0)).strftime("%Y-%m-%d")
    size = sum(each.st_size for each in statuses)
    return Listed(entry.name, entry.parent.name, size, written, is_in_use(entry), _content(entry), str(entry))


def _content(entry: Path) -> str:
    if manifest := read_json_or_empty(entry / MANIFEST):
        return f"{manifest.get('model')} in {manifest.get('bits')} bits by {manifest.get('quantizer')}"
    if entry.parent.name == KEPT_BY_ALL:
        return "a dataset from Python, which is removed only by its name"
    about: Any = read_json_or_empty(entry / "about.json")
    return ", ".join(about.get("sources", []))


def _table(entries: list[Listed]) -> str:
    width = max((len(each.name) for each in entries), default=0)
    lines = [
        f"{each.kind:<8} {each.name:<{width}} {each.bytes / GIB:9,.2f} GiB  {each.written}  {each.content}"
        + (" (in use)" if each.in_use else "")
        for each in entries
    ]
    lines.append(f"{cache_folder()} holds {_count(entries)}.")
    if entries:
        lines.append("To free space, run `fsdpqlora cache remove` with entries' names, or with all.")
    return "\n".join(lines)


def _count(entries: list[Listed]) -> str:
    size = sum(each.bytes for each in entries)
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'} of {size / GIB:,.2f} GiB"


def _remove(names: list[str]) -> list[Listed]:
    """Returns the removed entries. `all` skips the entries in use, whereas naming one of them is an error."""
    entries = {each.name: each for each in _entries()}
    if not names:
        raise UserError("cache remove needs the entries' names, or all.", "`fsdpqlora cache` lists them.")
    for name in names:
        if name != "all" and name not in entries:
            raise UserError(
                f"The cache has no entry {name}.{suggestion(name, entries)}", "`fsdpqlora cache` lists them."
            )
        if name != "all" and entries[name].in_use:
            raise UserError(f"A run is using {name}.", "Remove it when that run has ended.")
    chosen = [each for each in entries.values() if each.name in names or ("all" in names and each.kind != KEPT_BY_ALL)]
    with explaining_write_errors("An entry cannot be removed"):
        return [each for each in chosen if remove_unless_in_use(Path(each.path))]


def _fill(flags: dict[str, Any], as_json: bool) -> None:
    # Listing and removing need not wait for torch.
    from fsdpqlora.distributed.devices import claim_device
    from fsdpqlora.model.cache.supply import fill_ahead

    if "model_name" not in flags:
        raise UserError("cache fill needs --model_name.")
    config = ModelConfig.from_explicit(flags)
    if not recipe_of(config).quantizer:
        raise UserError(f"--train_type {config.train_type} quantizes nothing, so it has no weight cache.")
    with console(is_main=True, verbose=False, keep_stdout_clean=as_json), handling_stop_signals(_stop):
        fill_ahead(replace(config, weight_cache=True), claim_device(flags.get("device", "auto"), 0))


def _stop(number: int) -> NoReturn:
    raise Stopped("Stopped. The same command goes on from the layers that are done.")
