"""What counts as seen, what a run chooses by, and who is told the labels."""

import shutil
from dataclasses import replace

import pytest
import torch

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import ACTS, EMOTIONS, TOPICS
from evaluation.predictions import read_predictions
from lightning_modules.inference.reranker import Reranker
from retort.commands.exporting import export_run
from retort.config.composition import compose_config
from retort.config.typed import typed_config
from retort.launch.additions import addition_job
from retort.launch.planning import evaluation_job
from retort.pipeline.stages.judge import contrast_batches
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.fitted_runs import fit_here
from tests.retort.real_runs import (
    RELEASED,
    contexts,
    curves,
    eval_here,
    replies,
    resume_here,
    train_here,
)

pytestmark = pytest.mark.usefixtures("without_report")

LABELS = {"topic": TOPICS, "act": ACTS, "emotion": EMOTIONS}


def chats(name, count=8):
    """They share no word with each other, nor with those of another name."""
    return [
        " __eou__ ".join(f"{name}{n}x{turn} {name}{n}y{turn} {name}{n}" for turn in range(3))
        for n in range(count)
    ]


def reworded(line):
    return " ".join(reversed(line.split()))


def own_corpus(folder, **splits):
    folder.mkdir()
    for split, lines in splits.items():
        (folder / f"{split}.txt").write_text("\n".join(lines))
    return ["data=custom", f"data.root={folder}", "data.limit=null"]


def subsets(corpus, split):
    leaked, novel = (corpus.in_subset(split, name) for name in ("leaked", "novel"))
    return [
        "leaked" if one else "novel" if other else "clean" for one, other in zip(leaked, novel, strict=True)
    ]


def notes(run):
    return " ".join(run.read_record()["data"]["notes"])


def test_a_run_chooses_by_the_novel_examples_and_logs_every_subset(tmp_path):
    train = chats("a")
    data = own_corpus(
        tmp_path / "data",
        train=train,
        valid=[*train * 3, reworded(train[0]), *chats("b", 5)],
        test=chats("c", 2),
    )
    steps = ["trainer.max_steps=30", "trainer.val_check_interval=5", "trainer.patience=null", "optim.lr=3e-2"]
    run = train_here(tmp_path / "run", *data, *steps, "knn.index=exact", "callbacks=model_checkpoint")
    validations = [record for record in curves(run) if "valid/perplexity" in record]
    best, by_copies = (
        min(validations, key=lambda own: own[f"valid/{key}perplexity"]) for key in ("novel_", "")
    )
    assert torch.load(run.best_checkpoint, weights_only=True)["step"] == best["step"] != by_copies["step"]
    tuning = read_json(run.tuning("en"))
    assert tuning["model_perplexity"] == pytest.approx(best["valid/novel_perplexity"], rel=1e-4)
    kept = {int(path.stem.rpartition("=")[2]) for path in run.callback_checkpoints.glob("*.ckpt")}
    assert kept == {
        own["step"] for own in sorted(validations, key=lambda own: own["valid/novel_perplexity"])[:3]
    }


def test_without_novel_examples_nothing_is_chosen(tmp_path):
    train = chats("a")
    data = own_corpus(
        tmp_path / "data", train=train, valid=[*train[:4], *map(reworded, train)], test=chats("c", 2)
    )
    # At this rate the model only gets worse, so any choice would stop early.
    steps = ["trainer.val_check_interval=1", "trainer.patience=1", "optim.lr=3", "knn.index=exact"]
    reranker = [
        "rerank._target_=tests.retort.test_leaks.Counting",
        "rerank.name=count",
        "rerank.candidates=2",
    ]
    run = train_here(tmp_path / "run", *data, *steps, *reranker, "callbacks=early_stopping,model_checkpoint")
    assert torch.load(run.best_checkpoint, weights_only=True)["step"] == 4
    assert read_json(run.tuning("en"))["chosen"] == {"k": 16, "weight": 0.2, "temperature": 10}
    assert read_json(run.reranker_tuning("model+count")) == {"trials": 0}
    assert "the last one is kept" in notes(run)


class Counting(Reranker):
    tune_examples = 50

    def tune(self, trials):
        return {"trials": len(trials)}

    def scores(self, context, candidates):
        return [0] * len(candidates)


def test_a_judge_is_validated_on_novel_dialogues_or_on_none():
    corpus = AuditedCorpus.load(RELEASED / "tuned" / "corpus.jsonl.gz")
    config = typed_config(compose_config({"data.tasks": "en-en", "data.batch_size": "4"}))
    assert contrast_batches(replace(corpus, paraphrases={"valid": [0, 1]}), config)[1] is not None
    assert contrast_batches(replace(corpus, paraphrases={"valid": [0, 1, 2]}), config)[1] is None


@pytest.mark.parametrize("preset", ["hdld_dailydialog", "mbart_en-en", "mt5_en-en"])
def test_the_papers_presets_choose_on_all_examples(preset):
    assert compose_config({"experiment": preset})["trainer"]["monitor_subset"] == "all"


@pytest.mark.release
def test_every_ancestors_training_data_counts_as_seen_after_their_folders_are_gone(tmp_path):
    first, second = chats("a"), chats("b")
    held_out, expected = (
        [first[0], reworded(first[1]), second[0], *chats("d", 1)],
        ["leaked", "clean", "leaked", "novel"],
    )
    parent = None
    for name, train in {"first": first, "second": second, "third": chats("c")}.items():
        data = own_corpus(tmp_path / f"{name}-data", train=train, valid=held_out, test=held_out)
        start = [f"model.pretrained={parent.path}"] if parent else []
        run = fit_here(tmp_path / name, *data, *start, "knn=none", "trainer.max_steps=1")
        if parent:
            shutil.rmtree(parent.path)
        parent = run
    corpus = AuditedCorpus.load(resume_here(run).corpus)
    assert subsets(corpus, "valid") == subsets(corpus, "test") == expected
    assert [row.subset for row in read_predictions(run.predictions("model"))[::2]] == expected
    assert "unknown" not in notes(run)

    file = tmp_path / "new.txt"
    file.write_text("\n".join([first[2], reworded(second[2]), *chats("e", 1)]))
    other = evaluation_job(run.path, {"data": "custom", "data.root": str(file)}, "").corpus
    assert subsets(other, "test") == ["leaked", "clean", "novel"]
    added = addition_job(run.path, file, None, None, {"knn": "tuned"}).corpus
    assert subsets(added, "test") == expected and added.earlier == other.earlier == corpus.earlier


def test_a_released_parents_own_parent_is_followed_or_said_to_be_gone(tmp_path):
    grandparent, parent = (RunFolder(shutil.copytree(RELEASED / "tuned", tmp_path / name)) for name in "ab")
    stored = AuditedCorpus.load(grandparent.corpus)
    seen = [" __eou__ ".join(own.utterances["en"]) for own in stored.splits["train"]]
    # As the release left a run that it had trained further, on the first run's test dialogues.
    replace(stored, splits=stored.splits | {"train": stored.splits["test"][:1]}).save(parent.corpus)
    parent.config.write_text(
        parent.config.read_text().replace("pretrained: null", f"pretrained: {grandparent.path}")
    )
    note = "The model started from a run with other training data, which is not audited for leaks."
    parent.update_record(data=parent.read_record()["data"] | {"notes": [note]})

    data = own_corpus(tmp_path / "data", train=chats("a"), valid=chats("b"), test=[seen[3], *chats("c", 1)])
    settings = [*data, f"model.pretrained={parent.path}", "knn=none", "trainer.max_steps=1"]
    child = fit_here(tmp_path / "child", *settings)
    assert subsets(AuditedCorpus.load(child.corpus), "test") == [
        "leaked",
        "novel",
    ] and "unknown" not in notes(child)
    elsewhere = {"data": "custom", "data.root": str(tmp_path / "data")}
    assert subsets(evaluation_job(parent.path, elsewhere, "").corpus, "test")[0] == "leaked"
    shutil.rmtree(grandparent.path)
    lost = evaluation_job(parent.path, elsewhere, "").corpus
    assert "which is gone" in " ".join(lost.notes) and "novel" not in subsets(lost, "test")


def test_a_pretrained_models_data_is_said_to_be_unknown_in_its_descendants_too(tmp_path, causal_folders):
    settings = ["model=gpt", "knn=none", "data.limit=2", "trainer.max_steps=0"]
    parent = train_here(tmp_path / "parent", *settings, f"model.pretrained={causal_folders['gpt2']}")
    child = train_here(tmp_path / "child", *settings, f"model.pretrained={parent.path}")
    assert all("pretrained model's own training data is unknown" in notes(run) for run in (parent, child))
    assert not any(read_json(run.metrics)["labelled_baselines"] for run in (parent, child))


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """It never saw an unknown label."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return train_here(
            tmp_path_factory.mktemp("labelled"), "data.label_dropout=0", "knn=none", "trainer.max_steps=30"
        )


def labels_of(dialogue, turn):
    return dialogue.topic, dialogue.acts[turn], dialogue.emotions[turn]


def commonest_labels(run):
    train = AuditedCorpus.load(run.corpus).splits["train"]
    columns = zip(*(labels_of(own, turn) for own in train for turn in range(1, len(own))), strict=True)
    return {
        kind: LABELS[kind][max(sorted(own), key=own.count)] for kind, own in zip(LABELS, columns, strict=True)
    }


@pytest.mark.parametrize("system", ["copy", "random", "constant"])
def test_baselines_choose_among_the_responses_with_the_references_labels(labelled, system):
    splits, pools = AuditedCorpus.load(labelled.corpus).splits, {}
    for own in splits["train"]:
        for turn in range(1, len(own)):
            topic, act, emotion = labels_of(own, turn)
            for key in ((topic, act, emotion), (act, emotion), act):
                pools.setdefault(key, set()).add(own.utterances["en"][turn])
    for row in read_predictions(labelled.predictions(system)):
        number, turn = map(int, row.id.split(":"))
        topic, act, emotion = labels_of(splits["test"][number], turn)
        assert row.prediction in (pools.get((topic, act, emotion)) or pools.get((act, emotion)) or pools[act])


def test_chat_gives_a_model_only_labels_that_it_trained_on(labelled):
    trained, asked = TrainedRun(labelled.path), ([["Hello!"]], ["Hi."])
    assert trained.score(*asked) == trained.score(*asked, **commonest_labels(labelled))
    assert trained.score(*asked) != trained.score(*asked, act="commissive")


def test_a_run_is_tested_without_labels_as_it_chats_and_so_are_its_baselines(labelled, tmp_path):
    blind = eval_here(labelled.path, tmp_path / "blind", "data.labels=false")
    chatted = TrainedRun(labelled.path).reply(contexts(blind), **commonest_labels(labelled))
    assert replies(blind) == chatted == TrainedRun(blind.path).reply(contexts(blind))
    assert read_json(blind.metrics)["context"] != read_json(labelled.metrics)["context"]
    never_told = train_here(tmp_path / "never", "data.label_dropout=1", "knn=none", "trainer.max_steps=1")
    for system in ("copy", "random", "constant"):
        assert replies(blind, system) == replies(never_told, system) != replies(labelled, system)
    assert len(set(replies(blind, "constant"))) == 1
    with pytest.raises(UserError, match="training data has no act labels"):
        TrainedRun(never_told.path).reply([["Hello!"]], act="question")


@pytest.mark.parametrize("count", [1, 30])
def test_eval_tests_all_of_a_file_with_labels_that_the_model_knows(labelled, tmp_path, count):
    (tmp_path / "chats.txt").write_text("\n".join(chats("a", count)))
    run = eval_here(labelled.path, tmp_path / "run", "data=custom", f"data.root={tmp_path / 'chats.txt'}")
    with pytest.raises(UserError, match="wrong training data and licence"):
        export_run(run.path, tmp_path / "export")
    assert len(replies(run)) == 2 * count and "divided" not in notes(run)
    assert replies(run) == TrainedRun(labelled.path).reply(contexts(run), **commonest_labels(labelled))
