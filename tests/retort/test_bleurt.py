from dataclasses import replace
from statistics import fmean

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

from evaluation.predictions import read_predictions
from retort.commands.compare import compare
from retort.commands.measure import measure
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, made_up_run

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{rank}" for rank in range(40))]


def bleurt(run, model, *options):
    words = [f"metrics.bleurt.{option}" for option in (f"model={model}", *options)]
    return command_output(measure, run, "metrics=bleurt", *words)


def random_model(folder, model_class=BertForSequenceClassification, outputs=1, seed=0):
    torch.manual_seed(seed)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = BertConfig(vocab_size=len(TOKENS), num_labels=outputs, initializer_range=0.5, **shape)
    model, tokenizer = (
        model_class(config),
        BertTokenizer({token: index for index, token in enumerate(TOKENS)}),
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def test_bleurt_is_the_mean_output_on_reference_then_reply(tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    model, tokenizer = random_model(tmp_path / "judge")
    run = made_up_run(tmp_path / "run", {"data.tasks": ["en-en", "en-de"]})
    before = read_json(run.metrics)
    assert "bleurt" not in command_output(compare, run.path, "--format", "csv")

    text = bleurt(run.path, tmp_path / "judge", "batch_size=7")
    clean = [
        row for row in read_predictions(run.predictions("knn")) if row.task == "en-en" and not row.leaked
    ]
    outputs = [
        model(**tokenizer(row.reference, row.prediction, return_tensors="pt")).logits.item() for row in clean
    ]
    after = read_json(run.metrics)
    expected = before["systems"]["knn"]["en-en"]["clean"] | {"bleurt": fmean(outputs)}
    assert after["systems"]["knn"]["en-en"]["clean"] == pytest.approx(expected, abs=1e-5)
    assert after["systems"]["knn"]["en-de"] == before["systems"]["knn"]["en-de"]
    assert f"{fmean(outputs):.2f}" in text
    assert "<th>BLEURT</th>" in run.report.read_text(encoding="utf-8")
    assert "bleurt" in command_output(compare, run.path, "--format", "csv")


def test_empty_and_overlong_replies_are_scored(tmp_path, without_report):
    random_model(tmp_path / "judge")
    run = made_up_run(
        tmp_path / "run", dialogues=2, edit=lambda row: replace(row, prediction="w1 " * 600 * row.leaked)
    )
    bleurt(run.path, tmp_path / "judge")
    assert all("bleurt" in scores for scores in read_json(run.metrics)["systems"]["model"]["en-en"].values())


def test_a_model_is_known_by_its_weights_and_two_are_never_mixed(tmp_path, without_report):
    runs = [made_up_run(tmp_path / name, {"data.tasks": ["en-en", "en-de"]}, dialogues=2) for name in "ab"]
    for run, name in zip(runs, ("judge", "its copy"), strict=True):
        random_model(tmp_path / name)
        bleurt(run.path, tmp_path / name)
    assert "bleurt" in command_output(compare, runs[0].path, runs[1].path, "--format", "csv")
    random_model(tmp_path / "judge", seed=1)
    bleurt(runs[1].path, tmp_path / "judge", "languages=de")
    tasks = read_json(runs[1].metrics)["systems"]["model"]
    assert [task for task, subsets in tasks.items() if "bleurt" in subsets["all"]] == ["en-de"]
    with pytest.raises(UserError, match="different models"):
        command_output(compare, runs[0].path, runs[1].path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: None, "a folder that exists"),
        (lambda folder: folder.mkdir(), "Cannot load"),
        (lambda folder: random_model(folder, outputs=2), "not a regression model"),
        (lambda folder: random_model(folder, BertModel), "no weights for classifier"),
        (lambda folder: random_model(folder) and (folder / "tokenizer.json").unlink(), "no tokenizer"),
        (
            lambda folder: random_model(folder) and (folder / "model.safetensors").write_text("cut"),
            "Cannot load",
        ),
    ],
)
def test_an_unfit_model_is_refused_and_leaves_no_score(tmp_path, make, message):
    run = made_up_run(tmp_path / "run", dialogues=2)
    make(tmp_path / "judge")
    with pytest.raises(UserError, match=message):
        bleurt(run.path, tmp_path / "judge")
    assert "bleurt" not in run.metrics.read_text()


def test_a_run_without_english_replies_is_refused(tmp_path):
    random_model(tmp_path / "judge")
    run = made_up_run(tmp_path / "run", {"data.tasks": ["en-zh"]})
    with pytest.raises(UserError, match=r"does not support the language.*en-zh"):
        bleurt(run.path, tmp_path / "judge")
