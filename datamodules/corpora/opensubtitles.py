"""Reader for OpenSubtitles (Lison and Tiedemann 2016).

Each line of a file is either one dialogue, with `__eou__` between its utterances, or one subtitle.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from datamodules.corpora.downloads import Download, fetch
from datamodules.corpora.eou import EOU, has_eou, read_eou
from datamodules.corpora.faults import MAX_TURNS, language_code, require_languages, warn_about_lines
from datamodules.corpora.sources import Source, archive_members, list_sources, split_in_name
from datamodules.corpora.split_files import data_files, files_by_split
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import Corpus, Dialogue, ReadRequest
from retort_core.errors import UserError, require

log = logging.getLogger(__name__)

BASE_URL = "https://github.com/yq-wen/overlapping-datasets/releases/download/v0.1"


@dataclass
class OpenSubtitlesOptions:
    window: int = 8  # subtitles per dialogue, for a file with one subtitle per line
    # The maximum number of dialogues from such a file. The full English corpus would give tens of millions.
    max_windows: int = 1_000_000
    language: str = "en"

    def __post_init__(self) -> None:
        require(2 <= self.window <= MAX_TURNS, "data.window", self.window, f"from 2 to {MAX_TURNS}")
        require(self.max_windows >= 1, "data.max_windows", self.max_windows, "at least 1")
        self.language = language_code(self.language)


def read(request: ReadRequest, options: OpenSubtitlesOptions) -> Corpus:
    require_languages(
        request, [options.language], "this corpus", " Set data.language to the language of its text."
    )
    if request.root is None:
        require(options.language == "en", "data.language", options.language, "en unless data.root is set")
    root = request.root or fetch(Download("opensubtitles", BASE_URL, "cleaned_ost.zip", _check_archive))
    files = data_files(list_sources(root), root, [".txt", f".{options.language}"])
    # Prefer `__eou__` files, because a release may also have a file of context-response pairs for each split.
    dialogue_files = [file for file in files if has_eou(file)]

    splits, notes = {}, []
    for split, source in files_by_split(_files_to_read(dialogue_files, files), root).items():
        if source in dialogue_files:
            splits[split] = list(read_eou(source, options.language))
            continue
        windows = _windows(source, options)
        splits[split] = list(islice(windows, options.max_windows))
        if not splits[split]:
            raise UserError(f"{source} holds no dialogues: it has fewer than two lines of text.")
        note = (
            f"{source.name} has one subtitle per line, so it was cut into dialogues of {options.window} "
            "subtitles."
        )
        if next(windows, None) is not None:
            note += f" Only the first {options.max_windows:,} were read (data.max_windows)."
        log.info("%s", note)
        notes.append(note)
    corpus = complete_splits(splits, request.split_seed, str(root), request.for_testing)
    corpus.notes += notes
    corpus.notes.append(
        "This is not the HDLD paper's sample of OpenSubtitles, so scores are not comparable with the paper's."
    )
    return corpus


def _files_to_read(dialogue_files: list[Source], files: list[Source]) -> list[Source]:
    """Return the `__eou__` files. For a split that has no such file, return its other files."""
    covered = {split_in_name(file.name) for file in dialogue_files}
    return [file for file in files if file in dialogue_files or split_in_name(file.name) not in covered]


def _windows(source: Source, options: OpenSubtitlesOptions) -> Iterator[Dialogue]:
    """Cut a file with one subtitle per line into dialogues of `options.window` consecutive subtitles."""
    lines = source.nonblank_lines()
    while window := list(islice(lines, options.window)):
        for number, line in window:
            if EOU.search(line):
                raise UserError(
                    f"{source}, line {number}: found __eou__, but the start of the file has one subtitle "
                    "per line. Use one format throughout the file."
                )
        if len(window) == 1:
            warn_about_lines(
                source, [window[0][0]], "left out, because one final subtitle is too short for a dialogue."
            )
        else:
            yield Dialogue({options.language: tuple(line.strip() for _, line in window)})


def _check_archive(path: Path) -> None:
    members = archive_members(Source(path))
    if not any(
        member.suffix == ".txt" and split_in_name(member.name) and has_eou(member) for member in members
    ):
        raise UserError(f"{path} holds no train, valid or test file of __eou__ dialogues.")
    with Source(path).open_archive() as archive:
        if damaged := archive.testzip():
            raise UserError(f"{path} is damaged: {damaged} fails its checksum.")
