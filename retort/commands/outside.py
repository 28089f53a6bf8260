"""`retort examples` and `retort import`, which exchange examples and replies with other tools."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from retort.commands.train import ConfigDir, Settings
from retort_core.errors import require_choice
from retort_core.json_values import json_line

log = logging.getLogger(__name__)


def examples(
    settings: Settings = None,
    split: Annotated[
        str,
        typer.Option(
            help="The split: train, valid or test, or train_pairs or valid_pairs of data.preferences."
        ),
    ] = "test",
    config_dir: ConfigDir = None,
) -> None:
    """Print a corpus's examples as JSON Lines, for another tool to train on or reply to.

    Example: retort examples data=dailydialog --split train
    """
    from datamodules.audit.audited import AuditedCorpus
    from datamodules.dialogue import PAIR_SPLITS, SPLITS
    from datamodules.examples import DividedCorpus
    from retort.config.composition import compose_config
    from retort.config.overrides import parse_overrides
    from retort.config.targets import read_corpus
    from retort.config.typed import typed_config

    values = compose_config(parse_overrides(settings or []), config_dir, imports=["data"])
    data = typed_config(values).data
    require_choice("--split", split, (*SPLITS, *PAIR_SPLITS.values()) if data.preferences else SPLITS)
    divided = DividedCorpus(AuditedCorpus.audit(read_corpus(values), data), data)
    for row, example in enumerate(divided.described(split)):
        if (rejected := divided.examples[split].rejected(row)) is not None:
            example["rejected"] = rejected
        print(json_line(example))


def import_(
    file: Annotated[
        Path,
        typer.Argument(
            help="The replies: one per line in the order of retort examples, or JSON Lines with ids."
        ),
    ],
    settings: Settings = None,
    keep_marks: Annotated[
        bool,
        typer.Option(
            "--keep-marks", help="Accept subword marks, special tokens and \\n, and score them as text."
        ),
    ] = False,
    config_dir: ConfigDir = None,
) -> None:
    """Import another tool's replies as a run, with baselines, significance tests and a report.

    Example: retort import replies.txt data=dailydialog model.name=mine run_dir=runs/mine
    """
    from rich.console import Console

    from retort.config.overrides import parse_overrides
    from retort.launch.importing import import_replies
    from retort.reports.summary import print_summary

    folder = import_replies(file.expanduser(), parse_overrides(settings or []), config_dir, keep_marks)
    print_summary(folder, Console())
    log.info("Report: %s", folder.report)
