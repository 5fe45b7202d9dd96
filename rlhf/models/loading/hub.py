"""Resolve a model on the Hugging Face hub to one commit, and explain why one can't be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from transformers.utils import cached_file

from rlhf.errors import RLHFError, first_line, is_out_of_memory


def resolve_commit(repository: str, revision: str | None) -> str:
    """The commit that `revision` names: a branch, a tag or a commit. None is the main branch.

    Without a network, it is the commit that was last downloaded under that name.
    """
    try:
        file = huggingface_hub.hf_hub_download(repository, "config.json", revision=revision)
    except errors.EntryNotFoundError:  # an adapter has no config.json
        file = huggingface_hub.hf_hub_download(repository, "adapter_config.json", revision=revision)
    return Path(file).parent.name  # the cache keeps a file in snapshots/COMMIT/


def find_file(path: str, commit: str | None, name: str) -> Path | None:
    """A file of a model's folder or repository, downloaded if need be. None if there is none."""
    file = cached_file(path, name, revision=commit, _raise_exceptions_for_missing_entries=False)
    return Path(file) if file else None


@contextmanager
def reading(setting: str, path: str, part: str) -> Iterator[None]:
    """Turn any failure to read `part` of the model at `path` into an RLHFError with its cause."""
    try:
        yield
    except RLHFError:
        raise
    except Exception as error:  # the hub client, JSON and safetensors each have their own
        if is_out_of_memory(error):
            raise
        if "weights_only" in str(error):
            problem = "its weights are a pickle with code in it, which is never run."
        elif "trust_remote_code" in str(error):
            problem = "it needs its own code. If you trust that, set model.trust_remote_code=true."
        else:
            problem = _hub_problem(error, path) or f"cannot read its {part}: {first_line(error)}"
        raise RLHFError(f"{setting}={path}: {problem}") from None


def _hub_problem(error: BaseException, path: str) -> str | None:
    """transformers and the hub's client wrap each other's errors, so the whole chain is read."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)

    def has(kind: type[Exception]) -> bool:
        return any(isinstance(link, kind) for link in chain)

    hub = huggingface_hub.constants.ENDPOINT
    if has(errors.GatedRepoError):
        return (
            f"the model is gated. Ask for access at {hub}/{path}, and then log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if has(errors.RevisionNotFoundError):
        return "it has no such branch, tag or commit. Check model.revision."
    if has(errors.RepositoryNotFoundError):
        return (
            "no such folder, and no such model on the hub. If the model is private, log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if has(errors.HFValidationError):
        return "no such folder, and no model on the hub can have that name."
    if has(errors.RemoteEntryNotFoundError):
        return "its repository has no config.json, so transformers cannot load it."
    if has(errors.LocalEntryNotFoundError) and huggingface_hub.constants.HF_HUB_OFFLINE:
        return "no such folder. It is not in the cache, and HF_HUB_OFFLINE forbids downloading it."
    if has(errors.LocalEntryNotFoundError) or has(errors.HfHubHTTPError):
        return f"no such folder, and it could not be downloaded from {hub}: {first_line(chain[-1])}"
    return None
