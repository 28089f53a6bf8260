"""Compare Retort's speed with that of standard tools, such as plain transformers.

Usage: `python benchmarks/run.py [NAME]... [--quick] [--json]`.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from retort.environment import set_library_defaults
from retort_core.errors import USER_ERROR, UserError, require_choice

NAMES = (
    "train",
    "train_sorted",
    "time_to_quality",
    "hdld",
    "gpt_train",
    "gpt_train_whole",
    "dpo",
    "dpo_reply_logits",
    "gpt_decode",
    "candidates",
    "conversations",
    "decode",
    "decode_sorted",
    "decode_beam",
    "serve",
    "search",
    "exact",
    "index",
    "exemplars",
    "study_plan",
)


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(inner) for key, inner in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Default: all of {', '.join(NAMES)}.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Fewer steps and replies, and a small kNN datastore.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    run: Annotated[Path | None, typer.Option(help="An en-en run to decode with. Default: train one.")] = None,
    work: Annotated[Path, typer.Option(help="Where the models are kept.")] = Path("runs/benchmarks"),
) -> None:
    for name in names or ():
        require_choice("NAME", name, NAMES)
    set_library_defaults()
    import torch

    from speed.measuring import DEVICE
    from speed.suite import Suite

    suite, figures = Suite(work.absolute(), run, quick), {}
    conditions = {"quick": quick, "device": DEVICE.type, "threads": torch.get_num_threads()}
    with redirect_stdout(sys.stderr):
        # A child process inherits this one's peak memory, so NAMES lists the memory benchmarks first.
        for name in filter(lambda name: not names or name in names, NAMES):
            figures[name] = rounded(getattr(suite, name)()) | conditions
            print(f"{name}: {json.dumps(figures[name])}")
    print(json.dumps(figures, indent=2) if as_json else yaml.safe_dump(figures, sort_keys=False))


if __name__ == "__main__":
    try:
        typer.run(main)
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(USER_ERROR)
