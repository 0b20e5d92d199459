"""What the Hugging Face cache holds of a repository, found without the network."""

import json
import re
from pathlib import Path

from huggingface_hub import constants

from laguna_core.atomic import replacing
from laguna_core.checkpoint.fields import read_json
from laguna_core.checkpoint.index import weight_files
from laguna_core.checkpoint.pins import Repo
from laguna_core.errors import ModelError

PARTIAL = ".laguna.incomplete"  # ends the name of a file that is still arriving
_LISTING_VERSION = 1


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def storage(repo: Repo) -> Path:
    return root() / f"models--{repo.name.replace('/', '--')}"


def snapshot(repo: Repo) -> Path:
    """Of a repository whose revision is a commit."""
    return storage(repo) / "snapshots" / repo.revision


def listed() -> list[Repo]:
    """Every commit that laguna has fetched from."""
    paths = sorted(root().glob("models--*/laguna/*.json"))
    return [Repo(path.parents[1].name.removeprefix("models--").replace("--", "/"), path.stem) for path in paths]


def last_snapshot(repo: Repo) -> Path | None:
    """The one that the revision last meant."""
    if is_commit(repo.revision):
        return snapshot(repo)
    try:
        return snapshot(Repo(repo.name, (storage(repo) / "refs" / repo.revision).read_text(encoding="utf-8").strip()))
    except (OSError, ValueError):
        return None


def metadata_folder(repo: Repo) -> Path | None:
    """The snapshot that the revision last meant, if it has all of its small files."""
    if (folder := last_snapshot(repo)) is None:
        return None
    try:
        if not listing_path(folder).exists():
            return folder if _filled_by_another_tool(folder) else None
        listing = read_json(listing_path(folder))
        if listing.get("version") != _LISTING_VERSION:
            return None
        return folder if all((folder / name).exists() for name in listing["files"]) else None
    except (OSError, ValueError, KeyError, TypeError, ModelError):
        return None


def missing_weights(folder: Path) -> list[str]:
    return [name for name in weight_files(folder) if not (folder / name).exists()]


def remember(repo: Repo, commit: str, files: list[str]) -> Path:
    """Records which small files a commit has, since an absent file may be unfetched or may not exist."""
    folder = snapshot(Repo(repo.name, commit))
    _replace(listing_path(folder), json.dumps({"version": _LISTING_VERSION, "files": files}))
    if repo.revision != commit:
        _replace(storage(repo) / "refs" / repo.revision, commit)
    return folder


def listing_path(folder: Path) -> Path:
    return folder.parent.parent / "laguna" / f"{folder.name}.json"


def _replace(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() == text.encode():
        return  # so that a read-only cache works
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, durable=False) as file:
        file.write(text.encode())


def _filled_by_another_tool(folder: Path) -> bool:
    if missing_weights(folder):
        return False
    if "dflash_config" in read_json(folder / "config.json"):
        return True
    inline = read_json(folder / "tokenizer_config.json").get("chat_template")
    has_template = (folder / "chat_template.jinja").exists() or (bool(inline) and ".jinja" not in str(inline))
    return has_template and all((folder / name).exists() for name in ("tokenizer.json", "generation_config.json"))
