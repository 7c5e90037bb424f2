"""`--prompts hf://OWNER/NAME`: the first rows of a data set. huggingface_hub is optional, so this is imported late."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
import msgspec
from huggingface_hub import errors, get_cached_repo_tree, parse_hf_uri, resolve_revision
from huggingface_hub.utils.tqdm import disable_progress_bars

from harness.errors import InputError, unknown
from harness.traffic.hub_layout import Config, Part, part_at, part_named
from targets.settings import parse_keys

FORM = "hf://OWNER/NAME[@REVISION][/PATH] or hf://OWNER/NAME[@REVISION]:config=NAME,split=NAME"
KEYS = ("config", "split")
CARD = "README.md"
MAX_FILE_BYTES = 2**30
ENOUGH_BYTES, ENOUGH_FILES = 256 * 2**20, 100
"""No further file is fetched once either is reached."""


class DataSet:
    def __init__(self, name: str) -> None:
        """Settle the commit and its files. Without the hub, both come from huggingface_hub's cache."""
        self._name = name
        place, _, keys_text = name.removeprefix("hf://").removeprefix("datasets/").partition(":")
        with self._explaining_errors():
            uri = parse_hf_uri(f"hf://datasets/{place}")
            keys = parse_keys(keys_text) if keys_text else {}
            for key in keys.keys() - KEYS:
                raise unknown("key", key, KEYS)
            if keys and uri.path_in_repo:
                raise InputError("a path already says which files to read: leave out config and split")
            self._id = uri.id
            self._commit = resolve_revision(uri.id, repo_type="dataset", revision=uri.revision).resolved
            self._sizes_bytes = self._list_files()
            files = list(self._sizes_bytes)
            if uri.path_in_repo:
                self.part: Part = part_at(files, uri.path_in_repo)
            else:
                self.part = part_named(files, self._configs(), keys.get("config"), keys.get("split"))
        self.fetched = 0
        """How many of the part's files have been asked for."""

    @property
    def version(self) -> str:
        """What the name stood for this time."""
        facts = {"config": self.part.config, "split": self.part.split, "commit": self._commit}
        return ", ".join(f"{name} {value}" for name, value in facts.items() if value)

    def files(self) -> Iterator[Path]:
        """Each is fetched only when it is asked for."""
        fetched_bytes = 0
        for file in self.part.files[:ENOUGH_FILES]:
            size_bytes = self._sizes_bytes[file]
            if self.fetched and fetched_bytes + size_bytes > ENOUGH_BYTES:
                return
            with self._explaining_errors():
                if size_bytes > MAX_FILE_BYTES:
                    cause = f"{file} has {size_bytes / 2**30:.1f} GiB, over the limit of {MAX_FILE_BYTES // 2**30} GiB"
                    raise InputError(f"{cause} for a download: name a smaller file, as in hf://{self._id}/PATH")
                path = self._fetch(file)
            self.fetched += 1
            fetched_bytes += size_bytes
            yield path

    def _list_files(self) -> dict[str, int]:
        """Only a snapshot leaves the listing in the cache. It needs a file to fetch, and these two are small."""
        small = [CARD, ".gitattributes"]
        with disable_progress_bars():
            hub.snapshot_download(self._id, repo_type="dataset", revision=self._commit, allow_patterns=small)
        listing = get_cached_repo_tree(self._id, repo_type="dataset", revision=self._commit)
        return {each.path: each.size for each in listing}

    def _configs(self) -> list[Config]:
        if CARD not in self._sizes_bytes:
            return []
        metadata = hub.metadata_load(self._fetch(CARD)) or {}
        try:
            return msgspec.convert(metadata.get("configs") or [], list[Config])
        except msgspec.ValidationError as error:
            cause = f"the configs in its card are not valid ({error})"
            raise InputError(f"{cause}: name its files, as in hf://{self._id}/PATH") from None

    def _fetch(self, file: str) -> Path:
        return Path(hub.hf_hub_download(self._id, file, repo_type="dataset", revision=self._commit))

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library lets through the errors of its HTTP client, and of YAML.
            raise InputError(f"cannot use {self._name}: {_cause_of(error)}") from None


def _cause_of(error: Exception) -> str:
    match error:
        case InputError():
            return str(error)
        case errors.HfUriError() | errors.HFValidationError():
            return f"write it as {FORM}"
        case errors.GatedRepoError():
            return "it is gated, so accept its terms on the hub, and put your token in HF_TOKEN"
        case errors.RepositoryNotFoundError():
            return "the hub has no such data set. If it is private, put your token in HF_TOKEN"
        case errors.RevisionNotFoundError():
            return "it has no such revision"
        case errors.RevisionResolutionError() | errors.LocalEntryNotFoundError():
            return "it is not in the cache, and the hub cannot be reached (see HF_ENDPOINT and HF_HUB_OFFLINE)"
    return " ".join(str(error).split())[:200]
