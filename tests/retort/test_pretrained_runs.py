"""Whole runs from a pretrained model: causal, with LoRA, untrained, and on another corpus."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from datamodules.tokens.tokenizer import DialogueTokenizer
from evaluation.predictions import read_predictions
from lightning_modules.backbones.lora import merged_weights
from lightning_modules.seq2seq import Seq2Seq
from retort.commands.exporting import export_run
from retort.config.overrides import parse_overrides
from retort.experiment import build
from retort.launch.additions import addition_job
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retrieval.datastore import Datastore
from tests.marks import for_release
from tests.retort.real_runs import (
    ROOT,
    SMALL,
    code_blocks,
    contexts,
    curves,
    eval_here,
    replies,
    resume_here,
    run_here,
    train_here,
    weights,
)
from tests.small_models import save_small_model

pytestmark = pytest.mark.usefixtures("without_report")


def gpt(folder):
    return ["model=gpt", f"model.pretrained={folder}", "data.limit=5", "data.batch_size=2", "optim.lr=0.02"]


def exported(run, folder, monkeypatch):
    export_run(run.path, folder)
    monkeypatch.chdir(folder)
    names = {}
    exec(code_blocks(folder / "README.md")[0], names)
    return names


@pytest.mark.parametrize("family", ["llama", *for_release("gpt2")])
def test_a_causal_run_stores_explains_takes_additions_and_exports(
    causal_folders, family, tmp_path, monkeypatch
):
    causal_folder = causal_folders[family]
    run = train_here(tmp_path / "run", *gpt(causal_folder), "data.labels=false", "knn.index=exact")
    assert TrainedRun(run.path).reply(contexts(run)) == replies(run, "knn")
    assert read_json(run.metrics)["context"]["en-en"]["n"] > 0
    lengths, rows = read_json(run.result("lengths")), read_predictions(run.predictions("knn"))
    assert lengths["test"] == {"examples": len(rows), "lost_turns": 0} and lengths["limits"]["reply"] == 8
    assert any(row.evidence == {"cut": True} for row in read_predictions(run.predictions("model")))
    (tmp_path / "new.txt").write_text("Where is the lighthouse? __eou__ Past the pier.")
    added = run_here(
        addition_job(
            run.path, tmp_path / "new.txt", None, None, parse_overrides([f"run_dir={tmp_path / 'added'}"])
        )
    )
    explanation = TrainedRun(added.path, "knn.k=1", "knn.weight=1", "decode.max_tokens=30").explain(
        ["Where is the lighthouse?"]
    )
    assert explanation.reply == explanation.tokens[0].origins[0].response == "Past the pier."
    assert not explanation.evidence

    names, plain = exported(run, tmp_path / "plain", monkeypatch), TrainedRun(run.path, "knn=none")
    assert [names["reply"](own, "en") for own in contexts(run)[:8]] == replies(run)[:8]
    assert [names["reply"](["Hi", "Yes?"], "en", "Be brief.")] == plain.reply(
        [["Hi", "Yes?"]], persona="Be brief."
    )
    again = train_here(tmp_path / "again", *gpt(tmp_path / "plain"), "trainer.max_steps=0", "knn=none")
    assert replies(again) == replies(run)


@pytest.mark.release
def test_a_causal_run_takes_labels_and_several_tasks(causal_folders, tmp_path, monkeypatch):
    run = train_here(
        tmp_path / "run",
        *gpt(causal_folders["llama"]),
        "data.tasks=en-en,zh-de",
        "data.limit=3",
        "decode.beams=2",
        "knn.index=exact",
    )
    reply, trained = exported(run, tmp_path / "plain", monkeypatch)["reply"], TrainedRun(run.path, "knn=none")
    for task, language in (("en-en", "en"), ("zh-de", "de")):
        labels = "<topic:unknown><act:question><emotion:unknown>"
        assert [reply(["Hi"], language, labels=labels)] == trained.reply([["Hi"]], task=task, act="question")
    assert (
        len({*trained.score([["Hi"]], ["Ja"], task="zh-de"), *trained.score([["Hi"]], ["Ja"], task="en-en")})
        == 2
    )


@pytest.fixture(params=["gpt2", *for_release("llama", "bart", "mt5")])
def base(request, causal_folders, tmp_path):
    """A copy that the test may remove."""
    if request.param in causal_folders:
        return shutil.copytree(causal_folders[request.param], tmp_path / "base")
    return save_small_model(request.param, tmp_path / "base")


def give_names_of_format_2(path):
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["state_dict"] = {
        name.replace("trainable_tokens_delta.default", "parametrizations.weight.0.added_rows"): own
        for name, own in checkpoint["state_dict"].items()
    }
    # The optimiser's state goes by position, and format 2 has these rows first too.
    rows = next(own for name, own in checkpoint["state_dict"].items() if name.endswith("added_rows"))
    assert checkpoint["optimizer_states"][0]["state"][0]["exp_avg"].shape == rows.shape
    torch.save(checkpoint, path)


def test_lora_trains_adapters_and_added_tokens_resumes_and_is_saved_merged(base, tmp_path, monkeypatch):
    settings = [
        *gpt(base),
        "lora=default",
        "lora.rank=2",
        "model.trim_vocabulary=true",  # which makes the real vocabularies quick
        "knn=none",
        "data.limit=3",
        "trainer.checkpoint_minutes=0",
    ]
    run = train_here(tmp_path / "run", *settings)
    method, data = build(*SMALL, *settings)
    before, last, best = (
        {name: own.clone() for name, own in merged_weights(method.backbone.model).items()},
        weights(run.last_checkpoint),
        weights(run.best_checkpoint),
    )
    assert all(
        ".lora_" in name or name.endswith(("tokens_delta.default", "final_logits_bias")) for name in last
    )
    for name in before:
        moved = (before[name] != best[name]).reshape(len(before[name]), -1).any(dim=1)
        if "norm" in name.lower() or "ln_" in name:
            assert not moved.any()
        elif name.endswith(("wte.weight", "embed_tokens.weight")):
            layout = data.tokenizer.layout
            assert moved[layout.first_new_id :].any()
            assert moved[: layout.first_new_id].nonzero().flatten().tolist() == (layout.template_tokens or [])
    method.load_state_dict(last, strict=False)
    batch, merged = (
        next(iter(data.val_dataloader())),
        Seq2Seq.load_from_checkpoint(run.best_checkpoint).eval(),
    )
    torch.testing.assert_close(
        merged.backbone.score(batch), method.eval().backbone.score(batch), rtol=1e-4, atol=1e-4
    )

    def crash(self, *_):
        if self.global_step == 2:
            raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Seq2Seq, "on_train_batch_start", crash)
        train_here(tmp_path / "broken", *settings)
    if method.backbone.model.config.model_type in ("gpt2", "mt5"):
        give_names_of_format_2(RunFolder(tmp_path / "broken").last_checkpoint)
    assert curves(resume_here(RunFolder(tmp_path / "broken")))[-1] == curves(run)[-1]

    shutil.rmtree(base)
    reply, trained = exported(run, tmp_path / "plain", monkeypatch)["reply"], TrainedRun(run.path)
    assert [reply(own, "en") for own in contexts(run)[:4]] == trained.reply(contexts(run)[:4])
    with pytest.raises(UserError, match="only the weights that LoRA trains"):
        Seq2Seq.load_from_checkpoint(run.last_checkpoint)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora=default model.pretrained=null", "adapts a pretrained"),
        ("lora.rank=4", "Add lora=default"),
        ("lora=default lora.targets=absent", "lora.targets"),
        ("lora=default lora.targets=lm_head", "may be tied"),
    ],
)
def test_a_mistake_with_lora_is_named(causal_folders, settings, message):
    with pytest.raises(UserError, match=message):
        build(*SMALL, *gpt(causal_folders["gpt2"]), *settings.split())


def test_an_untouched_model_goes_through_store_tuning_and_test_with_no_new_token(base, tmp_path):
    run = train_here(
        tmp_path / "run",
        *gpt(base),
        "trainer.max_steps=0",
        "data.limit=2",
        "data.tasks=en-en,de-de",
        "knn.index=exact",
    )
    tokenizer, original = DialogueTokenizer.load(run.tokenizer), AutoTokenizer.from_pretrained(base)
    assert len(tokenizer) == len(original) and tokenizer.layout.labels == tokenizer.layout.language_tags == {}
    saved, pretrained = weights(run.best_checkpoint), load_file(base / "model.safetensors")
    assert all(torch.equal(saved[name], pretrained[name]) for name in pretrained)
    assert run.tuning("de").exists() and len(replies(run, "knn")) > 0 and not run.last_checkpoint.exists()


def test_an_untouched_chat_model_replies_as_it_does_in_transformers(causal_folders, tmp_path):
    folder = causal_folders["llama"]
    run = train_here(tmp_path, *gpt(folder), "trainer.max_steps=0", "knn=none")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for context, reply in list(zip(contexts(run), replies(run), strict=True))[:6]:
        messages = [
            {"role": ("user", "assistant")[(len(context) - 1 - turn) % 2], "content": text}
            for turn, text in enumerate(context)
        ]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        assert reply == tokenizer.decode(ids, skip_special_tokens=True).strip()


def test_another_corpus_is_tested_with_the_runs_store_and_audited_against_its_training(tmp_path):
    run = train_here(tmp_path / "run", "data.turns=released", "data.limit=4")
    known = (
        (ROOT / "datamodules/corpora/demo_data/en_train_human.txt").read_text().splitlines()[0].split("\t")[0]
    )
    fresh = "Is the ferry late? __eou__ Only by minutes. __eou__ Splendid."
    for split, lines in {"train": [fresh], "valid": [fresh], "test": [known, fresh]}.items():
        (tmp_path / f"{split}.jsonl").write_text(
            "\n".join(json.dumps(line.split(" __eou__ ")) for line in lines)
        )
    other = ["data=custom", f"data.root={tmp_path}"]
    again = eval_here(run.path, tmp_path.with_name(f"{tmp_path.name}-other"), *other)
    rows = read_predictions(again.predictions("knn"))
    assert [(row.reference, row.subset) for row in rows[-2:]] == [
        ("Only by minutes.", "novel"),
        ("Splendid.", "novel"),
    ]
    assert (
        all(row.leaked for row in rows[:-2]) and "trained on demo" in again.read_record()["data"]["notes"][-1]
    )
    assert again.tuning("en").samefile(run.tuning("en"))
    assert [row.prediction for row in rows] == TrainedRun(run.path).reply(contexts(again))
    rebuilt = eval_here(again.path, tmp_path.with_name(f"{tmp_path.name}-rebuilt"), "knn.key_dtype=float32")
    assert len(Datastore(rebuilt.datastores / "en")) == len(Datastore(run.datastores / "en"))
    for bad, message in (
        ("data.language=fr", "not trained for fr-fr"),
        ("data.source_tokens=200", r"data\.source_tokens was"),
    ):
        with pytest.raises(UserError, match=message):
            eval_here(run.path, tmp_path / "refused", *other, bad)
