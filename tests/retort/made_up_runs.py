"""Finished run folders that no model has made, and a way to call the commands that read them."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import typer
import yaml
from typer.testing import CliRunner

from evaluation.predictions import read_predictions, write_predictions
from evaluation.protocols import signature
from evaluation.scores.baselines import parrot_replies, random_replies
from evaluation.scores.subsets import describe_references, score_predictions
from evaluation.training_text import TrainingText
from retort.commands.compare import compare
from retort.run.folder import RunFolder
from retort_core.files import read_json, text_hash, write_json, write_text
from tests.evaluation.made_up_replies import made_up_predictions

AWKWARD_REPLIES = ["<script>alert(1)</script>", "=1+1", "50% & $x_1$", "[bold]a[/] :smile: \x1b[2J | b"]
_SCORED = {}


def made_up_run(path, settings=None, *, quality=0.3, dialogues=12, leaked_every=3, edit=None, notes=()):
    """A run with dotted `settings`. `edit` may replace each prediction of each system."""
    config = {
        "name": path.name,
        "seed": 0,
        "run_dir": str(path),
        "experiment_name": None,
        "model": {"name": "tiny", "width": 64},
        "data": {"name": "demo", "tasks": ["en-en"], "turns": "all", "limit": None, "dedupe": False},
        "optim": {"lr": 0.001},
        "knn": {"name": "tuned", "k": 16},
        "trainer": {"devices": 1},
        "logger": {"name": "csv", "log_text": True},
    }
    for key, value in (settings or {}).items():
        group, _, name = key.rpartition(".")
        (config[group] if group else config)[name] = value

    def predict(seed, quality):
        return [
            row
            for task in config["data"]["tasks"]
            for row in made_up_predictions(
                dialogues, seed, quality=quality, task=task, leaked_every=leaked_every
            )
        ]

    model = predict(config["seed"], quality)
    systems = {"model": model}
    if config["knn"]["name"] != "none":
        systems["knn"] = predict(config["seed"] + 100, quality + 0.1)
    responses = [row.reference for row in model if row.leaked] or ["w1 w2"]
    for system, replies in {
        "copy": [row.reference if row.leaked else responses[0] for row in model],
        "parrot": parrot_replies([row.context for row in model]),
        "random": random_replies(responses, len(model), config["seed"]),
        "constant": [responses[-1]] * len(model),
    }.items():
        systems[system] = [replace(row, prediction=reply) for row, reply in zip(model, replies, strict=True)]
    if edit:
        systems = {system: [edit(row) for row in rows] for system, rows in systems.items()}

    folder = RunFolder(path)
    for system, rows in systems.items():
        write_predictions(folder.predictions(system), rows)
    scores = {system: _scores(rows, responses) for system, rows in systems.items()}
    references = describe_references(systems["model"])
    write_json(
        folder.metrics, {"format": 1, "signature": signature(), "systems": scores, "references": references}
    )
    write_text(folder.config, yaml.safe_dump(config))
    data = {
        "hashes": {"train": text_hash(json.dumps(responses))},
        "dialogues": {"test": dialogues},
        "notes": list(notes),
    }
    write_json(
        folder.record,
        {"format": 1, "versions": {}, "data": data, "stages": {"prepare": {}, "fit": {"seconds": 1.5}}},
    )
    return folder


def _scores(predictions, responses):
    """Score the predictions once, since many made-up runs have the same replies."""
    key = text_hash(repr((predictions, responses)))
    if key not in _SCORED:
        training = TrainingText({row.language: responses for row in predictions})
        _SCORED[key] = score_predictions(predictions, training)
    return _SCORED[key]


def rewrite(run, system, reply):
    """Give a system of a made-up run the reply that `reply` makes of each of the model's predictions."""
    rows = read_predictions(run.predictions("model"))
    write_predictions(run.predictions(system), [replace(row, prediction=reply(row)) for row in rows])


def add_systems(run, names):
    """Add systems that reply as the model does."""
    metrics = read_json(run.metrics)
    for name in names:
        rewrite(run, name, lambda row: row.prediction)
        metrics["systems"][name] = metrics["systems"]["model"]
    write_json(run.metrics, metrics)


def with_awkward_reply(row):
    return replace(row, prediction=" ".join(AWKWARD_REPLIES))


def add_logs(folder, tokens=("a", "b", "c")):
    """Curves, a tuning surface and embeddings."""
    points = [{"step": step, "train/loss": 9 / step, "train/lr": 1e-3, "epoch": 0} for step in range(1, 9)]
    points += [{"step": step, "valid/perplexity": 90 / step, "valid/en-en/bleu2": step} for step in (4, 8)]
    points += [{"step": step, "valid/en-en/clean_bleu2": step / 2} for step in (4, 8)]
    write_text(folder.curves, "".join(json.dumps(point) + "\n" for point in points))
    random = np.random.default_rng(0)
    surface = {"k": [1, 8], "temperature": [1, 10, 100], "weight": [0, 0.2]}
    write_json(
        folder.tuning("en"),
        {
            "format": 1,
            "subset": "clean",
            "tokens": 500,
            "model_perplexity": 12.0,
            "perplexity": 10.0,
            "chosen": {"k": 8, "temperature": 10, "weight": 0.2},
            "surface": {**surface, "perplexity": random.uniform(10, 14, (2, 3, 2)).tolist()},
        },
    )
    write_json(
        folder.embeddings,
        {
            "tokens": list(tokens),
            "counts": [1 + 1000 // rank for rank in range(1, len(tokens) + 1)],
            "points": random.normal(size=(len(tokens), 2)).tolist(),
        },
    )


def command_output(command, *arguments, exit_code=0):
    """Standard output of a command function or a Typer app at 80 columns. Errors are raised."""
    app = command
    if not isinstance(app, typer.Typer):
        app = typer.Typer()
        app.command()(command)
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "80"}, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


def compared(*arguments):
    """The lines of `retort compare`'s CSV by task, subset, system and metric."""
    lines = csv.DictReader(io.StringIO(command_output(compare, *arguments, "--format", "csv")))
    return {(line["task"], line["subset"], line["system"], line["metric"]): line for line in lines}


def scores_of_replies(*arguments):
    """Return the lines of `compared` without the likelihood metrics, which earlier runs lack."""
    return {
        cell: line
        for cell, line in compared(*arguments).items()
        if cell[3] not in ("perplexity", "bits_per_byte")
    }
