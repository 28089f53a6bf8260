"""Reader for XDailyDialog (Liu et al. 2023): DailyDialog in English, German, Italian and Chinese."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from datamodules.audit.terms import audit_language
from datamodules.corpora.downloads import Download, fetch
from datamodules.corpora.faults import check_same_length, name_lines, require_languages, warn_about_lines
from datamodules.corpora.labelled import LabelFiles, read_with_inline_labels, read_with_side_labels
from datamodules.corpora.sources import Source, list_sources, nearest, sibling, split_in_name
from datamodules.corpora.splits import complete_splits
from datamodules.dialogue import SPLITS, Corpus, Dialogue, ReadRequest
from retort_core.errors import UserError

BASE_URL = (
    "https://raw.githubusercontent.com/liuzeming01/XDailyDialog/6e7ecf54c9f169215b4b8c18995c7aac74117127/data"
)
OFFICIAL_BLOB_IDS = {
    "de_train_human.txt": "98ea02ee796d1dff2011e6d617e75b258f940f27",
    "de_dev_human.txt": "7099dd183002c52cd41ca8ee9616e95f637ddbe1",
    "de_test_human.txt": "c69deabdf0d4608a3a8640d61a2f880b02cfa306",
    "en_train_human.txt": "800c43e4f13c9a04c9c2739d2a08da634d01f270",
    "en_dev_human.txt": "b5650634e12bf2942bf0f56b928cc89a499acc11",
    "en_test_human.txt": "3749d726c378c4996760b012c0144220edef1b41",
    "it_train_human.txt": "d4c207c5368c61de680d3346020ace213a79624c",
    "it_dev_human.txt": "2e78fab06516e5699ee03bc345762ab64f95b9ff",
    "it_test_human.txt": "49f3a849830891fd5ca62bcfc5f884f8950d358b",
    "zh_train_human.txt": "c5fa760c689ee22e0c847f102076883b876b5c06",
    "zh_dev_human.txt": "6b9bf62ba1f7c199a22e9b9ece9b4856b96bfcb1",
    "zh_test_human.txt": "8f9475866528e1fba2712adee0be41a10d060382",
}
# A translation error can give a dialogue more turns in one language than in another. If more than 1% of the
# dialogues are like that, the files are taken to be misaligned.
MAX_UNEVEN_SHARE = 0.01

_SPLIT_FILE = re.compile(r"([a-z]{2,3})_(train|dev|val|valid|validation|test)_human\.txt")
_UNSPLIT_FILE = re.compile(r"dialogues_text_([a-z]{2,3})\.txt")

_Files = dict[str, Source]  # by language; the first is the language in which train/test overlap is checked


def read(request: ReadRequest) -> Corpus:
    root = request.root or "XDailyDialog"
    sources = list_sources(request.root) if request.root else _download(request)
    if split_files := _matches_in_one_folder(sources, _SPLIT_FILE):
        files = _files_by_split(split_files, request, root)
        corpus = _read_splits(files, request, root)
        if not all(_is_official(source) for source in files.get("train", {}).values()):
            corpus.notes.append(
                "The train files differ from XDailyDialog's official files, so scores are not comparable "
                "with published scores."
            )
        return corpus
    if unsplit_files := _matches_in_one_folder(sources, _UNSPLIT_FILE):
        return _read_unsplit(unsplit_files, sources, request, root)
    raise UserError(
        f"data.root: {root} holds no XDailyDialog files, such as en_train_human.txt or dialogues_text_En.txt."
    )


def read_parallel_files(folder: Path, request: ReadRequest, name: str) -> Corpus:
    """Read another corpus of `{language}_{train,dev,test}_human.txt` files. `name` is for error messages."""
    sources = _matches_in_one_folder(list_sources(folder), _SPLIT_FILE)
    if not sources:
        raise UserError(f"{folder} holds no files such as en_train_human.txt.")
    return _read_splits(_files_by_split(sources, request, name), request, name)


def blob_id(source: Source) -> str:
    """Return git's blob id for the file's content."""
    with source.open() as stream:
        content = stream.read()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def _is_official(source: Source) -> bool:
    return blob_id(source) == OFFICIAL_BLOB_IDS.get(source.name)


def _download(request: ReadRequest) -> list[Source]:
    languages = _languages_to_read(request, [name[:2] for name in OFFICIAL_BLOB_IDS], "XDailyDialog")
    return [
        Source(fetch(Download("xdailydialog", BASE_URL, name, partial(_check_blob_id, expected))))
        for name, expected in OFFICIAL_BLOB_IDS.items()
        if name[:2] in languages
    ]


def _check_blob_id(expected: str, path: Path) -> None:
    if (actual := blob_id(Source(path))) != expected:
        raise UserError(f"{path} has the git blob id {actual}, not {expected}.")


def _matches_in_one_folder(sources: Sequence[Source], pattern: re.Pattern[str]) -> list[Source]:
    """Return the matching files of just one folder, so that all languages come from the same release."""
    matching = [source for source in sources if pattern.fullmatch(source.name)]
    if not matching:
        return []
    folder = nearest(list({source.folder: source for source in matching}.values())).folder
    return [source for source in matching if source.folder == folder]


def _languages_to_read(request: ReadRequest, present: Sequence[str], root: object) -> list[str]:
    """Return the language in which train/test overlap is checked, followed by the requested languages."""
    return list(dict.fromkeys([audit_language(present), *require_languages(request, set(present), root)]))


def _files_by_split(sources: Sequence[Source], request: ReadRequest, root: object) -> dict[str, _Files]:
    by_split_and_language: dict[tuple[str | None, str], list[Source]] = {}
    for source in sources:
        by_split_and_language.setdefault(
            (split_in_name(source.name), source.name.partition("_")[0]), []
        ).append(source)
    languages = _languages_to_read(request, [language for _, language in by_split_and_language], root)
    files = {}
    for split in SPLITS:
        present = [
            candidates[0]
            for (file_split, _), candidates in by_split_and_language.items()
            if file_split == split
        ]
        if present and (
            missing := [language for language in languages if (split, language) not in by_split_and_language]
        ):
            raise UserError(
                f"{present[0]} has no counterpart in {missing[0]}. Add the {split} file for that language."
            )
        if present:
            files[split] = {
                language: nearest(by_split_and_language[split, language]) for language in languages
            }
    return files


def _read_splits(files: dict[str, _Files], request: ReadRequest, root: object) -> Corpus:
    splits = {
        split: _align(
            {source: read_with_inline_labels(source, language) for language, source in by_language.items()},
            compare_labels=True,
        )
        for split, by_language in files.items()
    }
    return _without_uneven(complete_splits(splits, request.split_seed, str(root)))


def _read_unsplit(
    texts: Sequence[Source], sources: Sequence[Source], request: ReadRequest, root: object
) -> Corpus:
    by_language: dict[str, list[Source]] = {}
    for source in texts:
        by_language.setdefault(source.name.removesuffix(".txt").rpartition("_")[2], []).append(source)
    labels = LabelFiles(
        sibling(texts[0], sources, "dialogues_topic.txt"),
        sibling(texts[0], sources, "dialogues_action.txt", "dialogues_act.txt"),
        sibling(texts[0], sources, "dialogues_emotion.txt"),
    )
    versions = {}
    for language in _languages_to_read(request, list(by_language), root):
        source = nearest(by_language[language])
        versions[source] = read_with_side_labels(source, language, labels)
        labels = LabelFiles()  # all languages share the labels, so read them and warn only once
    dialogues = _align(versions, compare_labels=False)
    corpus = _without_uneven(complete_splits({"train": dialogues}, request.split_seed, str(root)))
    corpus.notes.append(
        "These are not XDailyDialog's official splits, so scores are not comparable with published scores."
    )
    return corpus


def _align(versions: dict[Source, dict[int, Dialogue]], compare_labels: bool) -> list[Dialogue]:
    """Merge line N of each language's file into one dialogue, with the labels of the first file."""
    (first, first_lines), *translations = versions.items()
    dialogues = list(first_lines.values())
    for source, lines in translations:
        check_same_length(first, len(dialogues), source, len(lines))
        uneven, relabelled = [], []
        for index, (number, translation) in enumerate(lines.items()):
            dialogue = dialogues[index]
            if len(translation) != len(dialogue):
                uneven.append(number)
            elif compare_labels and not translation.bad_labels and _labels(translation) != _labels(dialogue):
                relabelled.append(number)
            dialogues[index] = replace(dialogue, utterances=dialogue.utterances | translation.utterances)
        fault = f"the number of turns differs from that in {first}."
        if len(uneven) > MAX_UNEVEN_SHARE * len(dialogues):
            raise UserError(
                f"{source}, {name_lines(uneven)}: {fault} Line N must be the same dialogue in both."
            )
        warn_about_lines(source, uneven, f"{fault} These dialogues were left out.")
        warn_about_lines(
            source, relabelled, f"the labels differ from those in {first}. That file's labels are used."
        )
    return dialogues


def _labels(dialogue: Dialogue) -> tuple[object, ...]:
    return dialogue.topic, dialogue.acts, dialogue.emotions


def _without_uneven(corpus: Corpus) -> Corpus:
    """Drop the dialogues whose languages differ in their number of turns.

    Call this after splitting, so that the splits do not depend on which languages were read.
    """
    count = sum(map(len, corpus.splits.values()))
    for dialogues in corpus.splits.values():
        dialogues[:] = [
            dialogue for dialogue in dialogues if len(set(map(len, dialogue.utterances.values()))) == 1
        ]
    if left_out := count - sum(map(len, corpus.splits.values())):
        corpus.notes.append(
            f"Dialogues left out because their languages have different numbers of turns: {left_out:,}."
        )
    return corpus
