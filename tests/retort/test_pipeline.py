import json
import math
import re
import shutil

import pytest
import torch
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu
from transformers import MT5Config

from evaluation.predictions import read_predictions
from retort.config.overrides import parse_overrides
from retort.launch.locking import claimed
from retort.launch.planning import evaluation_job, training_job
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from retort_core.text import word_tokens
from retrieval.datastore import Datastore
from tests.marks import for_release
from tests.retort.real_runs import (
    assert_same_results,
    copy_of,
    curves,
    eval_here,
    retort,
    run_here,
    small_job,
    train_here,
    weights,
)
from tests.small_models import save_small_model

# Only the large run has enough keys for the default index to be approximate.
SIZES = {
    "small": ["data.limit=12", "optim.lr=0.02", "knn.index=IVF16,Flat", "knn.tune_examples=8"],
    "large": ["data.limit=36"],
}


@pytest.fixture(scope="module", params=["small", *for_release("large")])
def run(request, tmp_path_factory):
    settings = [
        "data.tasks=en-en,de-zh",
        *SIZES[request.param],
        "trainer.max_steps=70",
        "trainer.val_replies=5",
    ]
    return train_here(tmp_path_factory.mktemp("é") / "run", *settings, "trainer.val_check_interval=30")


def test_a_run_leaves_every_result_in_its_folder(run):
    assert [path.name for path in run.contents if not path.exists()] == ["conversations"]  # off by default
    systems = read_json(run.metrics)["systems"]
    assert list(systems) == ["model", "knn", "copy", "parrot", "random", "constant"]
    for tasks in systems.values():
        assert {task: list(subsets) for task, subsets in tasks.items()} == {
            task: ["all", "clean", "novel", "leaked"] for task in ("en-en", "de-zh")
        }
    assert sorted(path.name for path in run.datastores.iterdir()) == ["en", "zh"]
    for language in ("en", "zh"):
        assert Datastore(run.datastores / language).manifest["index"]["factory"].startswith("IVF")
    assert weights(run.best_checkpoint) and weights(run.last_checkpoint)
    assert "valid/de-zh/bleu2" in run.curves.with_suffix(".csv").read_text().splitlines()[0]


def test_the_scores_are_nltks_on_the_saved_predictions(run):
    for task in ("en-en", "de-zh"):
        rows = [
            row for row in read_predictions(run.predictions("knn")) if row.task == task and not row.leaked
        ]
        references = [[word_tokens(row.reference)] for row in rows]
        replies = [word_tokens(row.prediction) for row in rows]
        expected = 100 * corpus_bleu(references, replies, (0.5, 0.5), SmoothingFunction().method1)
        scores = read_json(run.metrics)["systems"]["knn"][task]["clean"]
        assert (scores["n"], scores["bleu2"]) == (len(rows), pytest.approx(expected)) and expected > 0


def test_the_report_says_what_the_limits_cut(run, tmp_path):
    assert re.search(r"\b0 of \d+ test contexts [^.]* to fit in 256 tokens", run.report.read_text())
    limits = ["data.utterance_tokens=10", "data.source_tokens=15", "decode.min_tokens=8"]
    cut = train_here(tmp_path, "data.limit=2", "knn=none", *limits)
    rows, opened = read_predictions(cut.predictions("model")), open_run(cut.path)
    encode, train = opened.tokenizer.encode, opened.examples["train"]
    lost = sum(
        sum(min(len(ids) + 1, 10) for ids in encode(row.context)) > 12 for row in rows
    )  # beside 3 labels
    long = sum(len(ids) >= 10 for ids in encode(list(map(train.response, range(len(train))))))
    page = cut.report.read_text()
    assert 0 < lost < len(rows)
    assert re.search(rf"\b{lost} of {len(rows)} test contexts [^.]* to fit in 15 tokens", page)
    assert long and re.search(rf"\b{long} of {len(train)} training responses were truncated at 10 ", page)
    assert f"{len(rows)} of {len(rows)} replies from model were truncated at 8 tokens" in page


def test_fit_ends_with_a_validation_between_intervals(run):
    assert [record["step"] for record in curves(run) if "valid/perplexity" in record] == [30, 60, 70]


def test_a_moved_run_without_its_corpus_is_tested_again_to_the_same_results(tmp_path, without_report):
    write_chats(tmp_path / "chats.jsonl", "hello")
    run = train_here(tmp_path / "run", "data=custom", f"data.root={tmp_path / 'chats.jsonl'}")
    (tmp_path / "chats.jsonl").unlink()
    moved = RunFolder(run.path.rename(tmp_path / "moved"))
    assert_same_results(moved, eval_here(moved.path, tmp_path / "again"))


def test_adding_knn_by_a_resume_writes_the_report_again(tmp_path, monkeypatch):
    reported = []
    monkeypatch.setattr(
        "retort.pipeline.stages.report.write_run_report",
        lambda run, _: reported.append(read_json(run.metrics)),
    )
    train_here(tmp_path, "data.limit=3", "knn=none")
    train_here(tmp_path, "data.limit=3", "knn=tuned", "resume=true")
    assert ["knn" in metrics["systems"] for metrics in reported] == [False, True]


@pytest.mark.parametrize(
    ("settings", "index", "tuned"),
    [
        pytest.param(
            "knn=paper decode=beam decode.no_repeat_ngram=1 decode.min_tokens=7",
            "PQ16",
            False,
            marks=pytest.mark.release,
        ),
        ("knn=adaptive knn.index=exact knn.tune_examples=8 decode=sample", "exact", True),
    ],
)
def test_eval_takes_other_settings_and_leaves_the_run_alone(
    run, tmp_path, without_report, settings, index, tuned
):
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    again = eval_here(run.path, tmp_path / "again", *settings.split(), "data.test_examples=8")
    assert Datastore(again.datastores / "en").manifest["index"]["factory"].endswith(index)
    assert again.tuning("en").exists() == tuned
    for system in ("model", "knn"):
        old, new = (
            {(row.task, row.id, row.prediction) for row in read_predictions(folder.predictions(system))}
            for folder in (run, again)
        )
        assert new - old
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_an_eval_that_changes_only_knn_shares_the_other_systems_results(run, tmp_path, without_report):
    shared = eval_here(run.path, tmp_path / "shared", "knn.index=IVF16,Flat", "knn.probes=1")
    repeated = eval_here(shared.path, tmp_path / "repeated")
    assert shared.predictions("model").samefile(run.predictions("model"))
    assert not repeated.predictions("model").samefile(run.predictions("model"))
    assert read_json(shared.metrics) == read_json(repeated.metrics)
    recalls = [Datastore(own.datastores / "en").manifest["index"]["recall"]["value"] for own in (shared, run)]
    assert recalls[0] < recalls[1]


def test_a_store_from_other_weights_is_refused_in_chat_and_built_again_by_eval(
    small_run, tmp_path, without_report
):
    copy = copy_of(small_run, tmp_path / "copy")
    torch.save(torch.load(copy.best_checkpoint, weights_only=True) | {"step": 0}, copy.best_checkpoint)
    with pytest.raises(UserError, match="in its weights"):
        TrainedRun(copy.path).reply([["Hi"]], task="en-en")
    again = eval_here(copy.path, tmp_path / "again", "knn.tune_examples=2", "data.test_examples=2")
    assert not (again.datastores / "en" / "keys.bin").samefile(copy.datastores / "en" / "keys.bin")


def test_changes_that_would_make_another_run_are_refused_by_key(run):
    with pytest.raises(UserError, match=r"model\.width was 16 and is now 32"):
        training_job(
            parse_overrides(["resume=true", f"run_dir={run.path}", "model.width=32"]), "", None, None
        )
    with pytest.raises(UserError, match=r"data\.turns was all and is now released"):
        evaluation_job(run.path, {"data.turns": "released"}, "")
    with pytest.raises(UserError, match="already holds a run"):
        train_here(run.path)


def test_other_samples_come_from_decode_seed_and_keep_the_training_seed(run):
    with pytest.raises(UserError, match=r"seed was 0 and is now 1.*decode\.seed"):
        evaluation_job(run.path, {"seed": "1"}, "")
    contexts = [["Hello!"]] * 8
    default, same, other = (
        TrainedRun(run.path, "decode=sample", *words).reply(contexts, task="en-en")
        for words in ([], ["decode.seed=0"], ["decode.seed=1"])
    )
    assert default == same != other


def test_a_runs_config_repeats_it(run):
    repeated = training_job({"run_dir": str(run.path)}, "", None, run.config).values
    resumed = training_job({"run_dir": str(run.path), "resume": "true"}, "", None, None).values
    assert repeated == resumed | {"resume": False} and repeated["trainer"]["max_steps"] == 70


def test_a_folder_takes_one_job_and_no_files_are_written_over(tmp_path):
    with claimed(small_job(tmp_path / "a")), pytest.raises(UserError, match="Another job"):
        train_here(tmp_path / "a", "resume=true")
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"config\.yaml exists"):
        train_here(tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_a_failed_resume_changes_and_deletes_nothing(run, tmp_path):
    copy = RunFolder(
        shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("logs", "*.ckpt"))
    )
    done = retort("train", "resume=true", f"run_dir={copy.path}", "trainer.devices=[0,63]")
    assert done.returncode == 2 and "devices=[0,63]" in done.stderr and "Traceback" not in done.stderr
    assert copy.config.read_text() == run.config.read_text() and copy.metrics.exists()


def test_a_deleted_store_is_built_again(tmp_path, without_report):
    run = train_here(tmp_path / "run", "data.limit=3")
    shutil.rmtree(run.datastores)
    assert_same_results(run, eval_here(run.path, tmp_path / "again"))


def test_a_sample_of_the_test_examples_gets_the_same_replies_and_a_note(run, tmp_path, without_report):
    sampled = eval_here(run.path, tmp_path / "sampled", "data.test_examples=9", "knn=none")
    rows = read_predictions(sampled.predictions("model"))
    assert [row.task for row in rows] == ["en-en"] * 9 + ["de-zh"] * 9
    assert [row.id for row in rows[:9]] == [row.id for row in rows[9:]]
    assert all(row in read_predictions(run.predictions("model")) for row in rows)
    assert "at most 9 examples" in open_run(sampled.path).notes[-1]


@pytest.fixture
def own_method(tmp_path):
    """Writes a researcher's config folder whose method has the given `loss_terms` body."""

    def write(body):
        folder, module = tmp_path / "ideas", f"idea_{tmp_path.name}"
        (folder / "model").mkdir(parents=True)
        (folder / "model" / "idea.yaml").write_text(f"name: idea\n_target_: {module}.Idea\n")
        (folder / f"{module}.py").write_text(
            "from lightning_modules.seq2seq import Seq2Seq\n\n"
            "class Idea(Seq2Seq):\n"
            "    def loss_terms(self, batch):\n"
            "        terms = super().loss_terms(batch)\n"
            f"        {body}\n"
        )
        return folder

    return write


def test_a_new_loss_comes_from_outside_the_package(tmp_path, own_method, without_report):
    norms = "self.backbone.target_states(batch.forward).square().mean(dim=1)"
    folder = own_method(f"return terms | {{'small_states': 50 * batch.forward.mean({norms})}}")
    run = train_here(
        tmp_path / "run",
        "model=idea",
        "knn=none",
        "trainer.max_steps=10",
        "data.test_examples=4",
        config_dir=folder,
    )
    first, last = (record for record in curves(run) if "train/loss" in record)
    assert first["train/loss"] == pytest.approx(first["train/main"] + first["train/small_states"])
    assert last["train/small_states"] < 0.98 * first["train/small_states"]
    assert list(read_json(run.metrics)["systems"]) == ["model", "copy", "parrot", "random", "constant"]


def test_early_stopping_keeps_the_best_step(tmp_path, own_method, without_report):
    folder = own_method("return {'main': terms['main'] * (1 if self.global_step < 4 else -100)}")
    settings = [
        "trainer.max_steps=40",
        "trainer.val_check_interval=2",
        "trainer.patience=2",
        "optim.betas=0,0.9",
    ]
    run = train_here(
        tmp_path / "run", "model=idea", "knn=none", "data.test_examples=4", *settings, config_dir=folder
    )
    assert [record["step"] for record in curves(run) if "valid/perplexity" in record] == [2, 4, 6, 8]
    assert torch.load(run.best_checkpoint, weights_only=True)["step"] == 4


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, own_method):
    folder = own_method("return {'main': terms['main'] / (self.global_step != 3)}")
    settings = ["model=idea", "trainer.checkpoint_minutes=0", "trainer.val_check_interval=2"]
    with pytest.raises(UserError, match="loss is inf at step 4"):
        train_here(tmp_path / "run", *settings, config_dir=folder)
    last = torch.load(RunFolder(tmp_path / "run").last_checkpoint, weights_only=True)
    assert last["global_step"] == 3 and all(weight.isfinite().all() for weight in last["state_dict"].values())

    with pytest.raises(UserError, match=r"trainer\.max_time.* includes the [1-9]\d* s of training"):
        train_here(
            tmp_path / "run", *settings, "resume=true", "trainer.max_time=00:00:00:00", config_dir=folder
        )
    run = RunFolder(tmp_path / "run")
    best = run.best_checkpoint.read_bytes()
    run.last_checkpoint.unlink()
    with pytest.raises(UserError, match="loss is inf"):
        train_here(run.path, *settings, "resume=true", "trainer.max_time=null", config_dir=folder)
    assert [path.read_bytes() for path in run.best_checkpoint.parent.glob("best-*.ckpt")] == [best]


def test_the_checkpoint_can_be_chosen_by_bleu_on_clean_replies(tmp_path, without_report):
    settings = ["trainer.monitor=bleu1", "trainer.monitor_subset=clean", "trainer.val_replies=20", "knn=none"]
    steps = [
        "data.limit=24",
        "trainer.max_steps=40",
        "trainer.val_check_interval=10",
        "trainer.patience=null",
    ]
    run = train_here(tmp_path / "run", *settings, *steps, "data.test_examples=4")
    scores = {r["step"]: r["valid/en-en/clean_bleu1"] for r in curves(run) if "valid/clean_perplexity" in r}
    assert len(set(scores.values())) > 1
    assert torch.load(run.best_checkpoint, weights_only=True)["step"] == max(scores, key=scores.get)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model=mt5 model.pretrained={mt5} trainer.precision=16", "bf16"),
        ("knn.index=IVF64,PZ8", "knn.index"),
        ("decode.max_tokens=5000", "1024 positions"),
        ("model=hdld model.inter=false", "model.cross=false"),
        ("model=hdld model.dual_layers=deep", "model.dual_layers"),
        ("model=hdld model.dual_layers=99", "at most the main decoder's 1"),
        ("model=hdld data.source_tokens=1000", "data.source_tokens plus data.future_tokens"),
        ("model._target_=nowhere.Idea", "--config-dir"),
        ("data.tasks=en-fr", "fr"),
    ],
)
def test_a_bad_setting_is_refused_before_any_model_loads(tmp_path, settings, message):
    MT5Config().save_pretrained(tmp_path / "mt5")
    with pytest.raises(UserError, match=message):
        train_here(tmp_path / "run", *settings.format(mt5=tmp_path / "mt5").split())
    assert not RunFolder(tmp_path / "run").tokenizer.exists()


def test_hdld_runs_multilingual_under_knn_and_saves_only_what_generates(tmp_path, without_report):
    run = train_here(
        tmp_path / "run", "model=hdld", "data.tasks=de-de,zh-en", "model.length_ratio=1", "data.limit=3"
    )
    terms = [
        f"train/{side}/{term}"
        for side in ("forward", "backward")
        for term in ("main", "dual", "know", "distill")
    ]
    first = curves(run)[0]
    assert first["train/loss"] == pytest.approx(sum(first[term] for term in terms))
    assert list(read_json(run.metrics)["systems"]["knn"]) == ["de-de", "zh-en"]
    whole = weights(run.last_checkpoint)
    forward = {
        key.removeprefix("backbone.model."): whole[key] for key in whole if key.startswith("backbone.")
    }
    torch.testing.assert_close(dict(weights(run.best_checkpoint)), forward)
    assert len(forward) < len(whole) / 2


@pytest.mark.release
def test_a_pretrained_run_needs_its_base_model_no_more(tmp_path, without_report):
    base = save_small_model("mt5", tmp_path / "base")
    run = train_here(tmp_path / "run", "model=adalabel", f"model.pretrained={base}", "data.limit=3")
    shutil.rmtree(base)
    assert_same_results(run, eval_here(run.path, tmp_path / "again"))


def write_chats(path, first_word):
    chats = [
        {
            "messages": [
                {"role": role, "content": f"{first_word} {role} {n} {n * n}"}
                for role in ("client", "agent") * 2
            ]
        }
        for n in range(30)
    ]
    path.write_text("\n".join(map(json.dumps, chats)))


def test_a_users_file_trains_and_a_resume_notices_that_it_changed(tmp_path, without_report):
    chats = tmp_path / "chats (1).jsonl"
    write_chats(chats, "bonjour")
    settings = [
        "data=custom",
        f"data.root={chats}",
        "data.tasks=fr-fr",
        "data.language=fr",
        "data.respond_as=agent",
    ]
    run = train_here(tmp_path / "run", *settings)
    assert {row.reference.split()[1] for row in read_predictions(run.predictions("knn"))} == {"agent"}
    assert all(math.isfinite(value) for record in curves(run) for value in record.values())
    write_chats(chats, "salut")
    with pytest.raises(UserError, match=r"content of data\.root=.* has changed since the run began"):
        run_here(small_job(run.path, *settings, "resume=true"))


def test_scoring_knn_on_the_training_split_is_refused_before_training(tmp_path):
    for split in ("train", "valid", "test"):
        write_chats(tmp_path / f"{split}.jsonl", "hello" if split == "valid" else "hi")
    with pytest.raises(UserError, match="test split is the training split"):
        train_here(tmp_path / "run", "data=custom", f"data.root={tmp_path}")
