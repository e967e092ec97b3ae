"""Pushes a result to the Hugging Face hub as a private model, and downloads one from there."""

import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HFValidationError

from fsdpqlora.config.flags import OutputFlags
from fsdpqlora.errors import UserError, short_list
from fsdpqlora.export.model_card import public_card
from fsdpqlora.export.redact import public_copy
from fsdpqlora.runs.file_names import WEIGHTS
from fsdpqlora.runs.folder import RunFolder
from fsdpqlora.runs.own_files import listed_files
from fsdpqlora.runs.record import RunRecord
from fsdpqlora.system.files import names_in
from fsdpqlora.system.hub_errors import explaining_hub_errors, hub_cause, status_of
from fsdpqlora.system.logging import log
from fsdpqlora.weights.download import check_room, download, with_repo_files

REFUSALS = (400, 401, 403, 404)  # HTTP statuses that a retry will not change


def check_hub(name: str | None) -> None:
    """Creates the repository and checks write access. An unreachable hub only warns, because it may be back later."""
    if not name:
        return
    if not hub.get_token():
        raise UserError("--hub_model_id needs a token that may write.", "Run `hf auth login`, or set HF_TOKEN.")
    try:
        repository = hub.create_repo(name, private=True, exist_ok=True).repo_id
        hub.auth_check(repository, write=True)  # create_repo accepts a read-only token if the repository exists
    except HFValidationError:
        raise UserError(f"--hub_model_id {name} is not a valid id.", "Pass one like user/model.") from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP layer
        if status_of(error) in REFUSALS:
            raise UserError(
                f"The hub refuses --hub_model_id {name} to this token ({hub_cause(error)}).",
                "Check the name, and that the token may write there.",
            ) from None
        log.warning(f"The hub does not answer ({hub_cause(error)}). The run continues, and tries to push at its end.")
        return
    _refuse_if_public(repository)


def _refuse_if_public(repository: str) -> None:
    is_public = False
    with suppress(Exception):
        is_public = hub.model_info(repository).private is False
    if is_public:
        raise UserError(f"{repository} exists and is public.", "Make it private, or pass another --hub_model_id.")


def push_to_hub(config: OutputFlags, folder: RunFolder) -> RunRecord:
    record = folder.record
    name = config.hub_model_id
    if not name or record.pushed_to == name:
        return record
    try:
        _upload(folder.path, record, name)
    except Exception as error:  # the hub's client passes on the errors of its HTTP layer
        restarts = "--overwrite" if config.overwrite else None if config.resume else "--resume false"
        again = f"the same command without {restarts}" if restarts else "the same command again"
        raise UserError(
            f"The push to {name} failed ({hub_cause(error)}). The result is safe in {folder.path}.",
            f"Run {again} to push it; nothing is trained again.",
            is_transient=not isinstance(error, UserError) and status_of(error) not in REFUSALS,
        ) from None
    return folder.update(pushed_to=name)


def _upload(folder: Path, record: RunRecord, name: str) -> None:
    log.info(f"Pushing the result to {name}")
    repository = hub.create_repo(name, private=True, exist_ok=True).repo_id  # with its owner's name
    _refuse_if_public(repository)
    with public_copy(folder, record, public_card(folder, record, repository, is_on_the_hub=True)) as copy:
        files = names_in(copy)
        additions = [hub.CommitOperationAdd(file, copy / file) for file in files]
        hub.create_commit(repository, additions, commit_message="Add the result")
    _warn_of_other_weights(repository, files)


def _warn_of_other_weights(repository: str, pushed: list[str]) -> None:
    """Warns of other weights in the repository. They are not deleted, because they may be the user's base model."""
    with suppress(Exception):
        held = {file.rfilename for file in hub.model_info(repository).siblings or ()}.difference(pushed)
        if others := [name for name in held if WEIGHTS.fullmatch(name) or name == "adapter_config.json"]:
            log.warning(
                f"{repository} also holds {short_list(others)}, which may be loaded instead of this result. "
                "Delete what is old there, or pass another --hub_model_id."
            )


def find_result(name: str) -> Path:
    folder = Path(name).expanduser()
    # A typo such as output/dmeo must not fetch a stranger's run.
    if not re.fullmatch(r"(?!output/)\w[\w.-]*/[\w.-]+", name) or folder.parent.exists():
        return folder
    with explaining_hub_errors(name, "run", "run.json"):
        return _download_run(name)


def _download_run(name: str) -> Path:
    snapshot = Path(hub.hf_hub_download(name, "run.json")).parent  # fails early for a huge model that is not a run

    def checked(files: dict[str, str]) -> dict[str, str]:
        if lacking := {file for file in listed_files(snapshot) if file[0] != "."} - files.keys():
            raise UserError(f"{name} on the hub lacks {short_list(lacking)}.", "Push the run again.")
        return files

    if missing := [file for file in with_repo_files(name, snapshot, checked) if not (snapshot / file).exists()]:
        check_room(name, snapshot, missing)
        download(name, snapshot, missing)
    return snapshot
