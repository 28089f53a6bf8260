"""`retort score`: the scores of a file of replies."""

import json
from pathlib import Path
from typing import Annotated

import typer

from retort_core.errors import UserError


def score(
    predictions: Annotated[
        Path,
        typer.Argument(
            help="A JSON Lines, CSV, TSV or Parquet file with a prediction and a reference in each record. "
            "If you also give reference files, this is a text file with one reply per line."
        ),
    ],
    references: Annotated[
        list[Path] | None,
        typer.Argument(
            help="A text file with one reference per line. "
            "For several references, give more files, or separate them with tabs."
        ),
    ] = None,
    prediction: Annotated[str | None, typer.Option(help="The field that holds the reply.")] = None,
    reference: Annotated[
        str | None, typer.Option(help="The field that holds the reference or a list of references.")
    ] = None,
    keep_marks: Annotated[
        bool,
        typer.Option(
            "--keep-marks", help="Accept subword marks, special tokens and \\n, and score them as text."
        ),
    ] = False,
    lang: Annotated[
        str | None,
        typer.Option(help="The replies' language code. Default: guessed from the references' script."),
    ] = None,
    protocol: Annotated[
        str,
        typer.Option(
            help="How to compute BLEU: words (on lower-cased words) or released (XDailyDialog's script)."
        ),
    ] = "words",
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a file of replies against references, with BLEU, Distinct, F1 and sacreBLEU.

    These scores range from 0 to 100.

    Example: retort score replies.txt references.txt
    """
    from evaluation.counts import count_with_unknown_words, score_replies, unknown_words_note
    from evaluation.protocols import scoring_language, signature
    from evaluation.scores.catalogue import METRICS
    from evaluation.scores.reply_files import read_aligned, refuse_artifacts

    path = predictions.expanduser()
    if references and (prediction or reference):
        raise UserError("--prediction and --reference name the fields of one file. Give that file alone.")
    if references:
        replies, expected = read_aligned(path, [file.expanduser() for file in references], keep_marks)
    else:
        from datamodules.example_files import ExampleFile

        replies, expected = ExampleFile(path).scored_pairs(prediction, reference)
        if not keep_marks:
            refuse_artifacts(path, replies)
            refuse_artifacts(path, list(map(" ".join, expected)), "reference")
    language = lang or scoring_language(texts[0] for texts in expected)
    scores = score_replies(replies, expected, language, protocol)
    signature_text = signature(protocol, max(map(len, expected)))
    if unknown := count_with_unknown_words(replies):
        typer.echo(unknown_words_note(f"{unknown:,} of {len(replies):,}"), err=as_json)
    if as_json:
        typer.echo(json.dumps({**scores, "signature": signature_text}, indent=2))
        return
    empty = sum(not reply.strip() for reply in replies)
    typer.echo(f"{'Replies':<10}{len(replies):>7,}" + (f"  ({empty:,} empty)" if empty else ""))
    for name, metric in METRICS.items():
        if name in scores:
            typer.echo(f"{metric.title:<10}{scores[name]:>7.2f}")
    typer.echo(signature_text)
