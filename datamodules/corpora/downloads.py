"""Downloads of corpus files into the user's cache. A file is kept only if `Download.check` accepts it."""

import http.client
import logging
import os
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from retort_core.errors import UserError
from retort_core.files import atomic_path, cache_folder

log = logging.getLogger(__name__)

MAX_DOWNLOAD_BYTES = 2 << 30
_TIMEOUT_SECONDS = 30
_BLOCK_BYTES = 1 << 16
_ADVICE = "You can also get the corpus yourself and set data.root to it."


@dataclass(frozen=True)
class Download:
    corpus: str  # the name of the corpus's folder in the cache, and under the URL in RETORT_MIRROR
    base_url: str
    file_name: str
    check: Callable[[Path], None]  # raises UserError if the file is not the expected one

    @property
    def url(self) -> str:
        mirror = os.environ.get("RETORT_MIRROR")
        base = f"{mirror.rstrip('/')}/{self.corpus}" if mirror else self.base_url
        return f"{base}/{self.file_name}"


def fetch(download: Download) -> Path:
    """Return the path of the verified file in the cache, downloading the file if necessary."""
    path = cache_folder() / download.corpus / download.file_name
    if path.is_file():
        try:
            download.check(path)
        except UserError as error:
            log.warning("A cached file is damaged and will be downloaded again. %s", error)
        else:
            return path
    log.info("Downloading %s to %s.", download.url, path.parent)
    with atomic_path(path) as temporary:
        with temporary.open("wb") as file:
            file.writelines(_receive(download))
        try:
            download.check(temporary)
        except UserError as error:
            reason = str(error).replace(str(temporary), download.file_name)
            raise UserError(f"{download.url} gave the wrong file. {reason} {_ADVICE}") from error
    return path


def _receive(download: Download) -> Iterator[bytes]:
    url = download.url
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn())
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            Progress(*columns, console=console, redirect_stdout=False) as progress,
        ):
            expected = int(response.headers.get("Content-Length", 0))
            bar = progress.add_task(download.file_name, total=expected or None)
            received = 0
            while block := response.read(_BLOCK_BYTES):
                if not received and _is_web_page(block):
                    raise UserError(f"{url} gave a web page, not the corpus; the link may be dead. {_ADVICE}")
                received += len(block)
                if max(received, expected) > MAX_DOWNLOAD_BYTES:
                    raise UserError(f"{url} is larger than the limit of {MAX_DOWNLOAD_BYTES >> 20:,} MiB.")
                progress.update(bar, completed=received)
                yield block
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise UserError(f"Cannot download {url}: {error}. {_ADVICE}") from error
    if received < expected:
        raise UserError(f"The download of {url} stopped after {received:,} of {expected:,} bytes. Try again.")


def _is_web_page(head: bytes) -> bool:
    return (
        head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml"))
    )
