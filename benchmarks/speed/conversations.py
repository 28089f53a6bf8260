"""Greedy self-chat: the stage of `conversations=self`, against a loop over `generate`.

The loop holds one conversation at a time, with the run's exported model and its chat template. It reads
the whole conversation again at every turn, whereas Retort on a CPU keeps the keys and values between turns.
"""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules.queries import Query
from evaluation.conversations.conversation import Conversation, read_conversations
from retort.commands.exporting import export_run
from retort.config.overrides import parse_overrides
from retort.launch.locking import claimed
from retort.launch.planning import evaluation_job
from retort.messages import quiet_libraries
from retort.pipeline.devices import place_on
from retort.pipeline.loaded_model import loaded_model
from retort.pipeline.runner import Runner
from retort.pipeline.stages.converse import Converse
from retort.pipeline.stages.openings import Openings
from retort.pipeline.systems.plan import planned_systems
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.run import Run
from speed.measuring import DEVICE, Figures, peak_gb, timed, typical


def compare_conversations(trained: RunFolder, count: int, turns: int, sample: int) -> Figures:
    """Time `count` conversations in Retort, and estimate the loop's time from `sample` of them.

    The sample is spread over short and long conversations. Neither time includes loading the model.
    """
    quiet_libraries()
    settings = [
        "knn=none",
        "conversations=self",
        f"conversations.count={count}",
        f"conversations.turns={turns}",
    ]
    with TemporaryDirectory() as scratch:
        job = evaluation_job(trained.path, parse_overrides([*settings, f"run_dir={scratch}/run"]), "")
        with claimed(job) as folder:
            run = open_run(folder.path)
            seconds = _time_stage(run)
            conversations = read_conversations(folder.conversations("model"))
            lengths = [sum(map(len, run.tokenizer.encode(talk.replies))) for talk in conversations]
            ours = {"conversations": len(conversations), "seconds": seconds, "peak_gb": peak_gb()}
            ours["tokens_per_turn"] = float(np.mean(lengths)) / turns
            export_run(trained.path, Path(scratch, "export"))
            chosen = [conversations[index] for index in typical(lengths, sample)]
            baseline = _time_loop(run, Path(scratch, "export"), chosen)
    baseline["estimated_seconds_for_all"] = baseline["seconds"] * len(conversations) / sample
    return {"ratio": baseline["estimated_seconds_for_all"] / seconds, "ours": ours, "baseline": baseline}


def _time_stage(run: Run) -> float:
    place_on(run, DEVICE)
    model = planned_systems(run)["model"]
    Runner(run, [Openings()]).execute()
    loaded_model(run)
    return timed(Runner(run, [Converse(model)]).execute)[1]


def _time_loop(run: Run, export: Path, conversations: Sequence[Conversation]) -> Figures:
    """Hold these conversations again from their openings, and report how many come out the same."""
    model: Any = AutoModelForCausalLM.from_pretrained(export).to(DEVICE)
    tokenizer: Any = AutoTokenizer.from_pretrained(export)
    written_tokens = []

    def reply(texts: list[str]) -> str:
        messages = Query("en-en", tuple(texts)).messages
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt.to(DEVICE))[0, prompt["input_ids"].shape[1] :].tolist()
        ids = [token for token in ids if token != run.tokenizer.layout.eos]
        written_tokens.append(len(ids))
        return run.tokenizer.decode([ids])[0]

    def repeats(conversation: Conversation) -> bool:
        texts = conversation.utterances_before(conversation.opening)
        for _ in conversation.replies:
            texts.append(reply(texts))
        return texts == conversation.utterances_before(len(conversation.messages))

    reply(["A warm-up"])
    are_same, seconds = timed(lambda: list(map(repeats, conversations)))
    return {
        "conversations": len(conversations),
        "seconds": seconds,
        "tokens_per_turn": float(np.mean(written_tokens[1:])),
        "same_transcripts_as_retort": float(np.mean(are_same)),
    }
