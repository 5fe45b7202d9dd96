"""Upload an export to the Hugging Face hub. The token is the hub client's own, and is never stored.

This module imports nothing heavy, so that a command can check before it loads torch.
"""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from rlhf.errors import RLHFError, first_line

log = logging.getLogger(__name__)

# If an earlier export left one of these in the repository, transformers might load it instead.
_REPLACED = [
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "adapter_model.*",
    "config.json",
    "adapter_config.json",
]
# The seconds for which the hub may be silent. It can take a minute over a commit.
_SECONDS_TO_ANSWER, _SECONDS_IN_UPLOAD = 30, 120


def check_push(repository: str) -> None:
    """Refuse a bad name or a missing token, without asking the hub."""
    try:
        validate_repo_id(repository)
    except errors.HFValidationError:
        raise RLHFError(
            f"Cannot push to {repository}: a repository is called NAME or OWNER/NAME, each of up "
            "to 96 letters, digits, '-', '_' and '.'."
        ) from None
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise RLHFError(f"Cannot push to {repository}: HF_HUB_OFFLINE forbids it.")
    if not huggingface_hub.get_token():
        raise RLHFError(
            f"Cannot push to {repository}: log in with `hf auth login` or set HF_TOKEN."
        )


def open_repository(repository: str, private: bool) -> str:
    """Create the repository if need be, and check that it can be written. Returns its full name."""
    check_push(repository)
    hub = huggingface_hub.HfApi()
    try:
        with _waiting_at_most(_SECONDS_TO_ANSWER):
            name = hub.create_repo(repository, private=private, exist_ok=True).repo_id
            hub.auth_check(name, write=True)
            is_private = hub.model_info(name).private
    except Exception as error:  # the client and its HTTP library each have their own
        raise RLHFError(f"Cannot push to {repository}: {_reason(error)}") from None
    if is_private != private:
        found, wanted = ("private", "public") if is_private else ("public", "private")
        raise RLHFError(
            f"Cannot push to {name}: it is {found}, and the export is to be {wanted}. Name another "
            "repository, or change export.private (for rlhf export: --public)."
        )
    return name


def push(export: Path, repository: str) -> None:
    """Upload the folder `export` into a repository that `open_repository` has returned."""
    hub = huggingface_hub.HfApi()
    log.info("Pushing %s to %s/%s.", export, hub.endpoint, repository)
    try:
        with _waiting_at_most(_SECONDS_TO_ANSWER):  # an upload would try a silent hub six times
            hub.auth_check(repository, write=True)
        with _waiting_at_most(_SECONDS_IN_UPLOAD):
            hub.upload_folder(
                repo_id=repository,
                folder_path=export,
                commit_message="Upload a model trained with rlhf",
                delete_patterns=_REPLACED,
            )
    except Exception as error:
        deleting = [f"--delete={pattern}" for pattern in _REPLACED]
        again = shlex.join(["hf", "upload", repository, str(export), ".", *deleting])
        raise RLHFError(
            f"The export is whole in {export}, but pushing it failed: {_reason(error)} To try "
            f"again: {again}"
        ) from None


@contextmanager
def _waiting_at_most(seconds: float) -> Iterator[None]:
    """Limit each silence of the hub. Its client would wait for ever, and takes no timeout."""

    def limit(request: Any) -> None:
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write"), seconds)

    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def _reason(error: Exception) -> str:
    if type(error).__name__.endswith("Timeout"):  # the client's releases differ in their library
        return f"the hub at {huggingface_hub.constants.ENDPOINT} does not answer."
    if not isinstance(error, errors.HfHubHTTPError):
        return f"{first_line(error).rstrip('.')}."
    if error.response.status_code in (401, 403, 404):
        return "the hub refuses. Check the owner's name, and that your token may write there."
    return f"the hub answers {error.response.status_code}, {error.server_message or 'and no more'}."
