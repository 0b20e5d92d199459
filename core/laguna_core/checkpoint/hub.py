"""Every call to the Hugging Face hub, with its failures turned into messages."""

import errno
import hashlib
import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers, tqdm

from laguna_core.checkpoint import cache
from laguna_core.checkpoint.pins import Repo
from laguna_core.errors import LagunaError, MachineError, ModelError, UsageError

_LISTING_TIMEOUT = 15  # seconds


class Unreachable(ModelError):
    """The hub gave no answer about the repository, so a cached copy may stand in."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int | None
    blob: Path  # where the cache keeps it

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.laguna.incomplete")

    def on_disk(self) -> int:
        for path in (self.partial, self.blob):
            try:
                return path.stat().st_size
            except FileNotFoundError:
                continue
        return 0


class _Silent(tqdm):
    """Stands in for the hub's progress bars."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


class _Appender(io.BufferedWriter):
    """Ends a transfer at its next write once `stop` is set."""

    def __init__(self, path: Path, stop: threading.Event) -> None:
        super().__init__(io.FileIO(path, "ab"))
        self._stop = stop

    def write(self, chunk: Any) -> int:
        if self._stop.is_set():
            raise InterruptedError
        return super().write(chunk)


def list_files(repo: Repo) -> tuple[str, set[str]]:
    """The commit that the revision means, and its files."""
    with explained(repo):
        info = HfApi().model_info(repo.name, revision=repo.revision, timeout=_LISTING_TIMEOUT)
    commit = repo.revision if cache.is_commit(repo.revision) else info.sha or ""
    if not cache.is_commit(commit):
        raise Unreachable(f"{constants.ENDPOINT} named no commit for {repo.name}. Check HF_ENDPOINT and any proxy.")
    return commit, {sibling.rfilename for sibling in info.siblings or ()}


def describe(repo: Repo, name: str) -> RemoteFile:
    with explained(repo, name):
        metadata = get_hf_file_metadata(hf_hub_url(repo.name, name, revision=repo.revision))
    if not re.fullmatch(r"[\w-]+", metadata.etag or ""):
        raise ModelError(f"{constants.ENDPOINT} gave no usable ETag for {name}. Check HF_ENDPOINT and any proxy.")
    return RemoteFile(name, metadata.size, cache.storage(repo) / "blobs" / str(metadata.etag))


def fetch(repo: Repo, name: str) -> None:
    with explained(repo, name):
        hf_hub_download(repo.name, name, revision=repo.revision, tqdm_class=_Silent)


def fetch_resumably(repo: Repo, file: RemoteFile, stop: threading.Event) -> None:
    """`hf_hub_download` discards a partial file when it is interrupted, so here it only links the finished blob."""
    if (file.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        lock = cache.storage(repo).parent / ".locks" / cache.storage(repo).name / f"{file.blob.name}.lock"
        with explained(repo, file.name):
            lock.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):
                if not file.blob.exists():
                    _transfer(repo, file, stop)
    fetch(repo, file.name)


def _transfer(repo: Repo, file: RemoteFile, stop: threading.Event) -> None:
    file.blob.parent.mkdir(parents=True, exist_ok=True)
    if file.size is None or file.on_disk() > file.size:
        file.partial.unlink(missing_ok=True)
    with _Appender(file.partial, stop) as sink:
        http_get(
            hf_hub_url(repo.name, file.name, revision=repo.revision),
            sink,
            resume_size=sink.tell(),
            headers=build_hf_headers(),
            expected_size=file.size,
            tqdm_class=_Silent,
        )
    if re.fullmatch(r"[0-9a-f]{64}", file.blob.name):  # the ETag of a large file is its SHA-256
        with file.partial.open("rb") as source:
            digest = hashlib.file_digest(source, "sha256").hexdigest()
        if digest != file.blob.name:
            file.partial.unlink()
            raise ModelError(f"{file.name} of {repo.name} arrived damaged (wrong SHA-256). Run the command again.")
    file.partial.replace(file.blob)


@contextmanager
def explained(repo: Repo, name: str | None = None) -> Iterator[None]:
    try:
        yield
    except LagunaError:
        raise
    except Exception as error:
        # The hub's HTTP library differs between its versions, so transport errors have no class to name.
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
        raise _explain(cause, repo, name) from error


def _explain(error: BaseException, repo: Repo, name: str | None) -> LagunaError:
    what = f"{name} of {repo.name}" if name else repo.name
    if isinstance(error, HfHubHTTPError):
        return _refusal(error, repo, what)
    if isinstance(error, HFValidationError):
        return UsageError(f"{repo.name} is neither a folder nor a valid repository name. Check the spelling.")
    if isinstance(error, OfflineModeIsEnabled):
        return Unreachable(f"{what} is not in the cache and HF_HUB_OFFLINE is set. Unset it to download.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return MachineError(
            f"Cannot write {what} to {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HUB_CACHE to another folder."
        )
    detail = f"{type(error).__name__}: {error}".splitlines()[0]
    return Unreachable(
        f"Cannot fetch {what} from {constants.ENDPOINT} ({detail:.200}). "
        "Check the network and run the command again; what has arrived is kept."
    )


def _refusal(error: HfHubHTTPError, repo: Repo, what: str) -> ModelError:
    status, page = error.response.status_code, f"{constants.ENDPOINT}/{repo.name}"
    if isinstance(error, RevisionNotFoundError):
        return ModelError(f"{repo.name} has no revision {repo.revision} (HTTP {status}). See {page} for those it has.")
    if isinstance(error, GatedRepoError) or status == 403:
        return ModelError(
            f"Access to {what} is denied (HTTP {status}). Accept its terms at {page}, "
            "and set HF_TOKEN to a token that may read it."
        )
    if status == 401:
        return ModelError(
            f"{what} is private or does not exist, or the token is invalid (HTTP 401). "
            "Check the name, and set HF_TOKEN to a token that may read it."
        )
    if status == 404:
        return ModelError(f"{what} was not found on the hub (HTTP 404) and is not a folder. Check the name.")
    return Unreachable(f"The hub answered HTTP {status} for {what}. Try again later; what has arrived is kept.")
