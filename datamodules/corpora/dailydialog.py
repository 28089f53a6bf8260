"""Reader for DailyDialog (Li et al. 2017), from a zip per split, a zip of those zips, or unpacked folders."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from datamodules.corpora.downloads import Download, fetch
from datamodules.corpora.faults import require_languages
from datamodules.corpora.labelled import LabelFiles, read_with_side_labels
from datamodules.corpora.sources import Source, archive_members, list_sources, nearest, sibling
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import Corpus, Dialogue, ReadRequest
from retort_core.errors import UserError

BASE_URL = "https://huggingface.co/datasets/roskoN/dailydialog/resolve/main"
# Different copies of the archives differ in their bytes, so a download is checked by its dialogue count.
DIALOGUE_COUNTS = {"train": 11_118, "validation": 1_000, "test": 1_000}

_SPLIT_SPELLINGS = {"train": ["train"], "valid": ["validation", "valid", "val", "dev"], "test": ["test"]}
_UNSPLIT_FILE = "dialogues_text.txt"


def read(request: ReadRequest) -> Corpus:
    require_languages(request, ["en"], "DailyDialog", " data=xdailydialog has its translations.")
    sources = list_sources(request.root) if request.root else _download()
    splits = {}
    for split, spellings in _SPLIT_SPELLINGS.items():
        names = [f"dialogues_{spelling}.txt" for spelling in spellings]
        if texts := [source for source in sources if source.name in names]:
            text = nearest(texts)
            splits[split] = _read_file(text, sources, text.name.removeprefix("dialogues"))
    if not splits:
        texts = [source for source in sources if source.name == _UNSPLIT_FILE]
        if not texts:
            raise UserError(
                f"data.root: {request.root} holds no DailyDialog files, "
                f"such as train.zip, dialogues_train.txt or {_UNSPLIT_FILE}."
            )
        splits["train"] = _read_file(nearest(texts), sources, ".txt")
    return complete_splits(splits, request.split_seed, str(request.root))


def _read_file(text: Source, sources: Sequence[Source], suffix: str) -> list[Dialogue]:
    files = (sibling(text, sources, f"dialogues_{kind}{suffix}") for kind in ("topic", "act", "emotion"))
    return list(read_with_side_labels(text, "en", LabelFiles(*files)).values())


def _download() -> list[Source]:
    archives = [
        fetch(Download("dailydialog", BASE_URL, f"{split}.zip", partial(_check_archive, split)))
        for split in DIALOGUE_COUNTS
    ]
    return [source for archive in archives for source in list_sources(archive)]


def _check_archive(split: str, path: Path) -> None:
    # Reading every member also makes zipfile verify its checksum.
    counts = {source.name: sum(1 for _ in source.nonblank_lines()) for source in _text_members(path)}
    count = counts.get(f"dialogues_{split}.txt", 0)
    if count != DIALOGUE_COUNTS[split]:
        raise UserError(f"{path} holds {count:,} {split} dialogues, not {DIALOGUE_COUNTS[split]:,}.")


def _text_members(path: Path) -> list[Source]:
    return [source for source in archive_members(Source(path)) if source.name.startswith("dialogues_")]
