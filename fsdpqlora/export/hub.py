"""Pushes a result to the Hugging Face hub, as a private model."""

import fnmatch
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError

from .card import rename_in_card
from .config import Config
from .console import log
from .errors import UserError, first_line, some
from .run_folder import RESULT_FILES, Record, RunFolder, result_files


def check_hub(name: str | None) -> None:
    """Making the repository is the one sure test of a token's rights. A hub that is down can be back by the end."""
    if not name:
        return
    if not hub.get_token():
        raise UserError("--hub_model_id needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    try:
        repository = hub.create_repo(name, private=True, exist_ok=True).repo_id
    except HFValidationError:
        raise UserError(f"--hub_model_id {name} is no valid id. Give one like user/model.") from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP layer
        if getattr(getattr(error, "response", None), "status_code", None) in (400, 401, 403, 404):
            raise UserError(
                f"The hub refuses --hub_model_id {name} to this token ({_cause(error)}). "
                "Check the name, and that the token may write there."
            ) from None
        log.warning(f"The hub does not answer ({_cause(error)}). The run goes on, and tries to push at its end.")
        return
    _refuse_if_public(repository)


def _refuse_if_public(repository: str) -> None:
    is_public = False
    with suppress(Exception):
        is_public = hub.model_info(repository).private is False
    if is_public:
        raise UserError(f"{repository} exists and is public. Make it private, or give another --hub_model_id.")


def publish(config: Config, folder: RunFolder) -> Record:
    record, name = folder.record or folder.read(), config.hub_model_id
    if not name or record.get("pushed_to") == name:
        return record
    return folder.update(pushed_to=name) if _push(folder.path, name) else record


def _push(folder: Path, name: str) -> bool:
    log.info(f"Pushing the result to {name}")
    try:
        repository = hub.create_repo(name, private=True, exist_ok=True).repo_id
        _refuse_if_public(repository)
        rename_in_card(folder, repository)  # which has its owner's name, even if `name` lacks it
        files = [path.name for path in result_files(folder)]
        hub.upload_folder(repo_id=repository, folder_path=folder, allow_patterns=files, commit_message="Add the result")
    except Exception as error:
        rename_in_card(folder, str(folder))
        log.warning(f"The push failed ({_cause(error)}). The result is safe in {folder}; the same command tries again.")
        return False
    _warn_of_other_weights(repository, files)
    return True


def _warn_of_other_weights(repository: str, pushed: list[str]) -> None:
    """They are not ours to delete: the repository may be the user's base model."""
    with suppress(Exception):
        held = {file.rfilename for file in hub.model_info(repository).siblings or ()}.difference(pushed)
        if others := {name for pattern in RESULT_FILES for name in fnmatch.filter(held, pattern)}:
            log.warning(
                f"{repository} also holds {some(others)}, which may be loaded in the place of this result. "
                "Delete what is old there, or give another --hub_model_id."
            )


def _cause(error: Exception) -> str:
    return first_line(error).replace(hub.get_token() or "\0", "***")
