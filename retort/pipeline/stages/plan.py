"""The stages of a run, in their order."""

from collections.abc import Mapping, Sequence
from typing import Any

from evaluation.metric import Metric
from retort.config.targets import Target, input_files, sections
from retort.pipeline.stages.converse import conversation_stages
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.measure import measure_stages
from retort.pipeline.stages.openings import Openings
from retort.pipeline.stages.pairs import Pairs, reranked_model
from retort.pipeline.stages.perplexity import ScoreReferences
from retort.pipeline.stages.prepare import Prepare
from retort.pipeline.stages.report import Report
from retort.pipeline.stages.score import Score
from retort.pipeline.stages.test import Test
from retort.run.folder import REFERENCE_STAGE
from retort.run.run import Run
from retort.run.stage import Stage
from retort.run.system import System, stages_of


def plan(
    run: Run, systems: Mapping[str, System], metrics: Mapping[str, Metric], trackers: Sequence[Any] = ()
) -> list[Stage]:
    """Return the run's stages. `trackers` are the Lightning loggers that fit writes to."""
    stages: list[Stage] = [Prepare()]
    if run.has_conversations:
        stages.append(Openings())
    if Fit.name in systems["model"].needs:
        from retort.pipeline.stages.preferences import around_fit  # imports torch

        stages += around_fit(run, Fit(run.values, trackers))
    # The plain model comes first in `systems`, so it is tested before any kNN datastore is built.
    for system in systems.values():
        stages += [*stages_of(system), Test(system)]
        if scorer := system.scorer():
            stages.append(ScoreReferences(scorer))
    stages += [stage for system in systems.values() for stage in system.later_stages()]
    if run.has_conversations:
        stages += conversation_stages(run, systems.values())
    if run.config.pairs.count:
        stages.append(Pairs(systems[reranked_model(run, advice="Add rerank=mbr, or set pairs.count=null.")]))
    stages += [_named_stage(run, section) for section in sections(run.values, ["stages"])]
    stages += measure_stages(run, systems, metrics)
    # Only fit reads the reference model's stage, which a finished run therefore neither plans nor needs.
    scored = [stage for stage in stages if stage.name != REFERENCE_STAGE]
    return [*stages, Score(systems, scored), Report(metrics)]


def _named_stage(run: Run, section: str) -> Stage:
    """Build the stage that a config section such as `stages.embeddings` names."""
    stage: Stage = Target.named_in(run.values, section, Stage)()
    stage.name = section.partition(".")[2]
    stage.settings = (*(stage.settings or ()), section)
    stage.files = {**stage.files, **input_files(run.values, section)}
    return stage
