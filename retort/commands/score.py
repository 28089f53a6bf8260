"""`retort score`: the scores of line-aligned text files."""

import json
from pathlib import Path
from typing import Annotated

import typer


def score(
    predictions: Annotated[Path, typer.Argument(help="One reply per line; a blank line is an empty reply.")],
    references: Annotated[
        list[Path],
        typer.Argument(help="A reference per line. For several, give more files, or put tabs between them."),
    ],
    lang: Annotated[
        str | None, typer.Option(help="The replies' language code. Default: by the references' script.")
    ] = None,
    protocol: Annotated[
        str, typer.Option(help="words, or released for the BLEU of XDailyDialog's own script.")
    ] = "words",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Score predictions against references: BLEU, Distinct, F1 and sacreBLEU, from 0 to 100."""
    from evaluation.aligned_files import read_aligned
    from evaluation.catalogue import METRICS
    from evaluation.counts import score_replies
    from evaluation.protocols import scoring_language, signature

    replies, expected = read_aligned(predictions.expanduser(), [path.expanduser() for path in references])
    language = lang or scoring_language(own[0] for own in expected)
    scores = score_replies(replies, expected, language, protocol)
    signed = signature(protocol, max(map(len, expected)))
    if as_json:
        typer.echo(json.dumps({**scores, "signature": signed}, indent=2))
        return
    empty = sum(not reply.strip() for reply in replies)
    typer.echo(f"{'Replies':<10}{len(replies):>7,}" + (f"  ({empty:,} empty)" if empty else ""))
    for name, metric in METRICS.items():
        if name in scores:
            typer.echo(f"{metric.title:<10}{scores[name]:>7.2f}")
    typer.echo(signed)
