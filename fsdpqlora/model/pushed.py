"""Finds a run's result by its name: a folder, or else a copy on the hub, which it downloads."""

import re
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError

from ..errors import UserError
from .download import available_files, check_room, download, failed_download


def find_result(name: str) -> Path:
    folder = Path(name).expanduser()
    # A slip such as output/dmeo must not fetch a stranger's run.
    if not re.fullmatch(r"(?!output/)\w[\w.-]*/[\w.-]+", name) or folder.parent.exists():
        return folder
    try:
        return _download(name)
    except UserError:
        raise
    except (RepositoryNotFoundError, HFValidationError):
        raise UserError(
            f"{name} is neither a folder in {Path.cwd()} nor a run on the Hugging Face hub. Check the spelling; "
            "for a private one, run `hf auth login` or set HF_TOKEN."
        ) from None
    except RemoteEntryNotFoundError:
        raise UserError(f"{name} on the hub has no run.json. Give a run that --hub_model_id has pushed.") from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP and file layers
        raise failed_download(name, error) from None


def _download(name: str) -> Path:
    snapshot = Path(hub.hf_hub_download(name, "run.json")).parent  # first, as a model that is no run may be huge
    if missing := [file for file in available_files(name, snapshot) if not (snapshot / file).exists()]:
        check_room(name, snapshot, missing)
        download(name, snapshot, missing)
    return snapshot
