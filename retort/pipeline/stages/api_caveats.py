"""The stage that adds caveats to the scores of a `model=api` run, such as how many replies were truncated."""

from collections.abc import Iterator, Sequence

from evaluation.predictions import Prediction
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage
from retort.run.system import uses_run_model

UNKNOWN_TRAINING_NOTE = (
    "The served model's training data is unknown, so it may have seen the test set, even its novel dialogues."
)


class ApiCaveats(Stage):
    """Publishes each caveat as a note in the run's report, and as a warning beside a study's verdicts."""

    name = "caveats"
    settings = splits = needs = ()

    def run(self, run: Run) -> None:
        """Do nothing, since `publish` needs only the predictions."""

    def publish(self, run: Run, scores: Scores) -> None:
        notes = scores.stage_scores.notes
        notes.append(UNKNOWN_TRAINING_NOTE)
        for system in filter(uses_run_model, scores.predictions):
            scores.warn("pretraining", system, UNKNOWN_TRAINING_NOTE)
            for kind, text in _caveats(scores.predictions[system], run.config.decode.reply_limit()):
                scores.warn(kind, system, text)
                notes.append(f"{system}: {text}")


def _caveats(predictions: Sequence[Prediction], max_tokens: int) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each warning about one system's replies."""
    of_total = f"of {len(predictions):,} replies"
    if count := sum("cut" in row.evidence for row in predictions):
        yield "truncation", f"{count:,} {of_total} were truncated at {max_tokens} tokens (decode.max_tokens)."
    if count := sum("fallback" in row.evidence for row in predictions):
        yield "fallback", f"{count:,} {of_total} are model.fallback_reply, because the server gave no reply."
    if names := {name for row in predictions for name in row.evidence.get("unused_settings", ())}:
        yield "settings", f"The server did not apply these settings: {', '.join(sorted(names))}."
