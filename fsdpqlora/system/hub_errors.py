"""Turns the errors of the Hugging Face hub's client into messages for the user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub as hub
from huggingface_hub import errors

from fsdpqlora.errors import UserError, first_line

SIGN_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def explaining_hub_errors(name: str, kind: str = "model", first_file: str = "config.json") -> Iterator[None]:
    """Turns download errors into `UserError`. The repository `name` should hold a `kind`, and so a `first_file`."""
    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated ({hub_cause(error)}).",
            f"Ask for access at https://huggingface.co/{name}, then {SIGN_IN}.",
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder in {os.getcwd()} nor a {kind} on the Hugging Face hub.",
            f"Check the spelling; for a private {kind}, {SIGN_IN}.",
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no such --revision.", "Pass one of its branches, tags or commits.") from None
    except errors.RemoteEntryNotFoundError:
        raise UserError(f"{name} on the hub has no {first_file}, so it is not a {kind}.", "Check the name.") from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP and file layers
        raise failed_download(name, error) from None


def failed_download(name: str, error: Exception) -> UserError:
    if status_of(error) in (401, 403):
        return UserError(
            f"The hub refuses {name} to this token ({hub_cause(error)}).", "Check the token's permissions."
        )
    return UserError(
        f"{name} is not a folder here and could not be downloaded ({hub_cause(error)}).",
        "Check the name, the network and the free disk space.",
        is_transient=True,
    )


def is_network_error(error: BaseException | None) -> bool:
    """Returns whether this error, or one that led to it, may go away on another try."""
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", 0)
    is_transport_error = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # in any HTTP client
    if is_transport_error or isinstance(error, ConnectionError | TimeoutError) or status == 429 or status >= 500:
        return True
    return is_network_error(error.__cause__ or error.__context__)


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(_deepest_reply(error), "response", None), "status_code", None)


def hub_cause(error: BaseException) -> str:
    """Returns the server's message, if any, without the token. The client's first line has only the request's id."""
    reply = _deepest_reply(error)
    message = getattr(reply, "server_message", None)
    cause = f"{status_of(error)}: {' '.join(message.split()).rstrip('.')}" if message else first_line(reply)
    return cause.replace(hub.get_token() or "\0", "***")


def _deepest_reply(error: BaseException) -> BaseException:
    if getattr(error, "server_message", None) or error.__cause__ is None:
        return error
    return _deepest_reply(error.__cause__)
