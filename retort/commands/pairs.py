"""`retort pairs`."""

import shlex
from typing import Annotated

import typer

from retort.commands.generate import Run, TaskName
from retort.commands.train import RunCodeDir, Settings
from retort.environment import importing_libraries
from retort_core.errors import UserError, require_choice


def pairs(
    run: Run,
    settings: Settings = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many training contexts to draw. Each gives one pair at most. "
            "Default: the run's pairs.count, or 1000.",
        ),
    ] = None,
    task: TaskName = None,
    config_dir: RunCodeDir = None,
) -> None:
    """Print preference pairs as JSON Lines: the reranker's best and worst reply to training contexts.

    The results are cached in the run's folder, so a repeated command continues where the last one stopped.

    Example: retort pairs runs/chats rerank=mbr --count 500
    """
    with importing_libraries():
        import torch

        from datamodules.settings import Task
        from lightning_modules.training.progress import progress_bar
        from retort.config.overrides import parse_overrides
        from retort.pipeline.stages.pairs import DEFAULT_COUNT, PairMaker, reranked_model, training_queries
        from retort.pipeline.systems.finished import checked_system, open_for_replying
        from retort.pipeline.systems.plan import planned_systems

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    opened = open_for_replying(run, parse_overrides(settings or []), config_dir, device)
    if not opened.has_corpus:
        raise UserError(f"{run} has no corpus, so it has no training contexts. Use the run's whole folder.")
    name = reranked_model(opened, advice=f"Add one: retort pairs {shlex.quote(str(run))} rerank=mbr")
    tasks = opened.config.data.tasks
    if task is None and len(tasks) > 1:
        raise UserError(f"This run has several tasks, so name one with --task: {', '.join(tasks)}.")
    chosen_task = Task.parse(task or tasks[0])
    require_choice("--task", str(chosen_task), tasks)
    system = checked_system(opened, planned_systems(opened), name).loaded()

    queries = training_queries(opened, chosen_task, count or opened.config.pairs.count or DEFAULT_COUNT)
    maker = PairMaker(system)
    unranked = maker.unranked(queries)
    with progress_bar("Making pairs", len(queries), True, done=len(queries) - len(unranked)) as advance:
        for batch in system.batched(unranked):
            maker.rank(batch)
            advance(len(batch))
    for line in maker.lines(queries):
        print(line)
