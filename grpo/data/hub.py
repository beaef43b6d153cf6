"""Lists the files of a data set on the Hugging Face Hub, and downloads only those that are asked for."""

import contextlib
import glob
import logging
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from grpo.errors import InputError, shorten

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10


class HubDataset:
    """Gives the files of one data set on the Hub, or of its cached copy if the Hub does not answer."""

    def __init__(self, name: str, key: str) -> None:
        self._name = name
        self._key = key
        self._offline = False
        disable_progress_bars()
        with self._as_input_error():
            try:
                info = HfApi().dataset_info(name, timeout=_TIMEOUT_SECONDS)
                self.names = [file.rfilename for file in info.siblings or []]
            except Exception as error:  # noqa: BLE001 (a node with no network can use an earlier download)
                try:
                    self.names = [file.path for file in get_cached_repo_tree(name, repo_type="dataset")]
                except CachedRepoTreeNotFoundError:
                    raise error from None
                self._offline = True
                log.info("The Hub didn't answer for %s (%s); using the cached copy.", name, type(error).__name__)

    def fetch(self, names: list[str]) -> list[Path]:
        if not self._offline:
            log.info("Fetching %s of %s from the Hub.", shorten(", ".join(names), 100), self._name)
        with self._as_input_error():
            folder = snapshot_download(
                self._name,
                repo_type="dataset",
                allow_patterns=[glob.escape(name) for name in names],
                local_files_only=self._offline,
                etag_timeout=_TIMEOUT_SECONDS,
            )
        return [Path(folder, name) for name in names]

    @contextlib.contextmanager
    def _as_input_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub, its HTTP client and the disk each have errors of their own
            cause = shorten(" ".join(str(error).split()), 300)
            raise InputError(
                f"{self._key}: {self._name} is no file or folder here, and can't be downloaded from the Hub. "
                f"Check the name, the network, and HF_TOKEN for a gated data set. {type(error).__name__}: {cause}"
            ) from error
