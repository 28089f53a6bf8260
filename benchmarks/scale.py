"""Time how long a corpus takes to read, audit for leaks and batch, at two corpus sizes.

Usage: `python benchmarks/scale.py [--examples N] [--json]`. Each size runs in a separate process, on a
synthetic file that `data=custom` divides into training, validation and test sets.
"""

import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

TURNS = 5  # gives four examples per dialogue
VOCABULARY_SIZE, TOKENIZER_DIALOGUES = 50_000, 20_000
GREETING = "hello and thank you for calling , how may i help you today ?"


def write_corpus(path: Path, examples: int) -> None:
    """Write a synthetic corpus, with utterances of 4 to 16 words that follow Zipf's law.

    Most dialogues start with the same greeting, and one dialogue in 20 is a duplicate.
    """
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(random.choice(letters, random.integers(2, 9))) for _ in range(VOCABULARY_SIZE)])
    cumulative = np.cumsum(1 / np.arange(1, VOCABULARY_SIZE + 1))
    with path.open("w") as file:
        line = ""
        for number in range(examples // (TURNS - 1)):
            if number % 20 != 1:
                drawn = words[np.searchsorted(cumulative, cumulative[-1] * random.random((TURNS, 16)))]
                turns = [" ".join(turn[: random.integers(4, 17)]) for turn in drawn.tolist()]
                line = " __eou__ ".join([GREETING, *turns[1:]] if number % 10 else turns)
            file.write(line + "\n")


def measure(path: Path) -> dict[str, float]:
    from datamodules.audit.audited import AuditedCorpus
    from lightning_modules.backbones.starting_point import starting_tokenizer
    from retort.config.composition import compose_config
    from retort.config.targets import read_corpus
    from retort.config.typed import typed_config
    from retort.experiment import make_data

    values = compose_config({"data": "custom", "data.root": str(path), "data.batch_size": "128"})
    config, times = typed_config(values), [time.perf_counter()]
    raw_corpus = read_corpus(values)
    times.append(time.perf_counter())
    corpus = AuditedCorpus.audit(raw_corpus, config.data)
    times.append(time.perf_counter())

    # Training the tokenizer is not timed. It uses a sample, so its cost is the same at both sizes.
    sample = corpus.splits["train"][:TOKENIZER_DIALOGUES]
    tokenizer = starting_tokenizer(
        config.model, ["en"], (line for dialogue in sample for line in dialogue.utterances["en"])
    )
    start = time.perf_counter()
    data = make_data(values)
    data.use(corpus, tokenizer)
    examples = sum(len(batch.rows) for step in data.train_dataloader() for batch in step.batches)
    examples += sum(len(batch.rows) for split in ("valid", "test") for batch in data.batches(split))
    seconds = {
        "read": times[1] - times[0],
        "audit": times[2] - times[1],
        "batch": time.perf_counter() - start,
    }
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"examples": examples, **seconds, "seconds": sum(seconds.values()), "peak_gb": peak / 1e9}


def main(examples: int = 2_200_000, as_json: Annotated[bool, typer.Option("--json")] = False) -> None:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, size in (("tenth", examples // 10), ("whole", examples)):
            path = Path(folder) / f"{name}.txt"
            write_corpus(path, size)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                figures[name] = process.submit(measure, path).result()
    ratio = figures["whole"]["seconds"] / figures["tenth"]["seconds"]
    if as_json:
        print(json.dumps({"scale": {"ratio": ratio, **figures}}, indent=2))
        return
    for name, size_figures in figures.items():
        print(f"{name}:", ", ".join(f"{key} {round(value, 2):,}" for key, value in size_figures.items()))
    print(f"Ten times the examples take {ratio:.1f} times as long.")


if __name__ == "__main__":
    typer.run(main)
