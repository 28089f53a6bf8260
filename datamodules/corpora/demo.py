"""The small corpus inside the package, which lets the default run work without a network."""

from pathlib import Path

from datamodules.corpora.xdailydialog import read_parallel_files
from datamodules.dialogue import Corpus, ReadRequest
from retort_core.errors import UserError

FOLDER = Path(__file__).with_name("demo_data")


def read(request: ReadRequest) -> Corpus:
    if request.root is not None:
        raise UserError(
            "data.root is set, but the demo corpus is built in. To read your files, choose their format "
            "with data=custom, data=xdailydialog, data=dailydialog or data=opensubtitles."
        )
    corpus = read_parallel_files(FOLDER, request, "the demo corpus")
    count = sum(map(len, corpus.splits.values()))
    corpus.notes.append(
        f"The demo corpus has {count} dialogues, generated from model-written phrases and built to show "
        "the effect of leaks. Its scores say nothing about a method."
    )
    return corpus
