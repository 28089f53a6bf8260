"""The stage that writes metrics.json and each system's score record.

A score record holds a system's statistics for each test dialogue.
"""

from collections.abc import Iterable, Sequence

from evaluation.predictions import write_predictions
from retort.pipeline.stages.measure import training_text
from retort.run.migrations.scores import stored_stage_scores
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.scoring import annotated, score_run
from retort.run.stage import Stage


class Score(Stage):
    """Computes the built-in metrics, and adds the scores from the `publish` hook of each earlier stage."""

    name = "score"
    settings = ()
    # The split `earlier` is the training data of the runs that the model was fine-tuned from.
    splits = ("train", "earlier", "test", "references")
    writes = ("metrics.json",)
    revision = 2
    is_shared = False  # `retort measure` may have added to metrics.json

    def __init__(self, systems: Iterable[str], stages: Sequence[Stage]) -> None:
        self.systems, self._earlier_stages = list(systems), {stage.name: stage for stage in stages}
        self.needs = list(self._earlier_stages)

    def run(self, run: Run) -> None:
        predictions = {}
        for system in self.systems:
            rows = run.predictions(system)
            predictions[system] = annotated(rows, run)
            if predictions[system] != rows:
                write_predictions(run.folder.predictions(system), predictions[system])

        # Keep the scores of stages that another command ran, such as an earlier `retort measure`.
        stored = stored_stage_scores(run, predictions)
        scores_by_stage = {name: stored[name] for name in stored if name in run.stages}
        for name, stage in self._earlier_stages.items():
            scores = Scores(predictions)
            stage.publish(stage.view_of(run), scores)
            scores_by_stage[name] = scores.stage_scores

        is_first_scoring = not run.folder.metrics.exists()
        # `labelled_baselines` records whether the baselines were given the test examples' labels.
        previous_summary = (
            {"labelled_baselines": run.has_labelled_examples}
            if is_first_scoring
            else run.folder.read_scores()
        )
        score_run(run, predictions, scores_by_stage, previous_summary, run.cached(training_text)).write(run)
