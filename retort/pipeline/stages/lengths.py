"""The stage that counts truncated contexts and responses."""

from dataclasses import asdict, replace
from typing import Any

from retort.pipeline.loaded_model import loaded_model
from retort.run.diagnostics import publish_lengths
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage


class Lengths(Stage):
    name = "lengths"
    settings = ("decode.max_tokens", "decode.min_tokens")
    splits = ("train", "test")

    def run(self, run: Run) -> dict[str, Any]:
        data, data_limits = loaded_model(run).data, run.tokenizer.layout.limits
        train, test = data.encoded("train"), data.encoded("test")
        # `lost_turns` counts the contexts that had to drop at least one utterance to fit the limit.
        counts = {
            name: {"examples": len(split.examples), "lost_turns": int(split.lost_turns().sum())}
            for name, split in (("train", train), ("test", test))
        }
        counts["train"]["cut_responses"] = int(train.cut_responses().sum())
        limits = replace(train.limits, reply=run.config.decode.reply_limit(data_limits))
        return counts | {"limits": asdict(limits), "split": run.evaluated_split}

    def publish(self, run: Run, scores: Scores) -> None:
        publish_lengths(scores, run.result(self.name))
