"""`retort audit`."""

import json
from typing import Annotated

import typer

from retort.commands.train import ConfigDir, Settings


def audit(
    settings: Settings = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")] = False,
    pairs: Annotated[
        int, typer.Option(min=0, help="Show up to this many near copies, and as many paraphrases.")
    ] = 3,
    config_dir: ConfigDir = None,
) -> None:
    """Check a corpus: print a few examples, and count its dialogues and leaks.

    A validation or test dialogue is leaked if it nearly copies training data.
    It is novel if it neither copies nor paraphrases training data. No model is loaded.

    Example: retort audit data=custom data.root=chats.jsonl
    """
    from rich.console import Console

    from datamodules.audit.audited import AuditedCorpus, held_out_findings, limited
    from datamodules.dialogue import PAIR_SPLITS
    from datamodules.examples import Examples
    from retort.config.composition import compose_config
    from retort.config.overrides import parse_overrides
    from retort.config.targets import read_corpus
    from retort.config.typed import typed_config
    from retort.reports.audit import (
        figures_grid,
        first_examples,
        print_closest_pairs,
        print_counts,
        split_counts,
        utterance_counts,
    )
    from retort.reports.formats import TerminalTable
    from retort.run.ancestry import with_ancestry

    values = compose_config(parse_overrides(settings or []), config_dir, imports=["data"])
    config = typed_config(values)
    data, model = config.data, config.model
    # If model.pretrained is an earlier run, that run's training data also counts as a source of leaks.
    corpus = limited(with_ancestry(read_corpus(values), model.pretrained, model.revision), data.limit)
    leak_checks = held_out_findings(corpus, data.leak_threshold)
    audited = AuditedCorpus.from_findings(corpus, leak_checks, data)
    counts, utterances_by_language = split_counts(corpus, audited, data), utterance_counts(corpus.splits)
    if as_json:
        typer.echo(json.dumps({"splits": counts, "languages": utterances_by_language}, indent=2))
        return
    console = Console()
    trained_on = audited.splits.get(PAIR_SPLITS["train"], audited.splits["train"])
    train = Examples.cut(trained_on[:100], data.parsed_tasks, data.turns)
    console.print(first_examples(train), markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(TerminalTable(figures_grid("All splits", "Language", utterances_by_language)))
    print_counts(counts, audited.notes, console)
    print_closest_pairs(corpus, leak_checks, pairs, console)
