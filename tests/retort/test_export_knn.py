"""An export with `--knn` replies as its run does, and holds nothing else of the run."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants

from retort.commands.exporting import export_run
from retort.run.exports import ExportFolder
from retort.run.folder import RunFolder
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.real_runs import ROOT, contexts, copy_of, replies, train_here
from tests.retort.test_manual import exit_code
from tests.small_models import save_small_model

pytestmark = pytest.mark.usefixtures("without_report")


@pytest.fixture(scope="module")
def export(learned_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    export_run(learned_run.path, folder, knn=True)
    return folder


def all_bytes(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return b"\n".join(
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files
    )


def test_its_replies_scores_and_evidence_are_the_runs(export, learned_run):
    exported, trained, chats = TrainedRun(export), TrainedRun(learned_run.path), contexts(learned_run)
    assert exported.reply(chats) == replies(learned_run, "knn") != replies(learned_run, "model")
    assert TrainedRun(export, system="model").reply(chats) == replies(learned_run, "model")
    assert exported.score(chats[:3], ["Yes."] * 3) == trained.score(chats[:3], ["Yes."] * 3)
    for chat in chats[:3]:
        explanation = exported.explain(chat)
        assert explanation == trained.explain(chat) and explanation.tokens[0].origins[0].context


def test_the_command_says_that_it_holds_training_text_and_generate_opens_it(small_run, tmp_path, capsys):
    assert exit_code(["export", str(small_run.path), str(tmp_path / "export"), "--knn"]) == 0
    notice = "The datastore contains training text"
    assert notice in capsys.readouterr().out and notice in (tmp_path / "export" / "README.md").read_text()
    (tmp_path / "contexts.txt").write_text("Hello\nA green tea, please.\n")
    outputs = []
    for source in (tmp_path / "export", small_run.path):
        words = [
            "generate",
            str(source),
            str(tmp_path / "contexts.txt"),
            "--act",
            "question",
            "knn.weight=0.9",
        ]
        assert exit_code(words) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]


def test_no_byte_holds_held_out_text_a_local_path_or_unstored_training_data(causal_folders, tmp_path):
    def dialogue(split, number):
        texts = [f"{split}mark{number} asks {turn} things" for turn in range(2)]
        return {"user": f"account-{split}-{number}", "messages": texts}

    corpus = tmp_path / "private-corpus"
    corpus.mkdir()
    for split in ("train", "valid", "test"):
        (corpus / f"{split}.jsonl").write_text("\n".join(json.dumps(dialogue(split, n)) for n in range(4)))
    data = ["data=custom", f"data.root={corpus}", "data.group_column=user", f"name={corpus}"]
    model = ["model=gpt", f"model.pretrained={causal_folders['gpt2']}", "trainer.max_steps=1"]
    run = train_here(tmp_path / "run", *data, *model, "knn.dialogues=2", config_dir=corpus)
    export_run(run.path, tmp_path / "export", knn=True)

    in_run, in_export = all_bytes(run.path), all_bytes(tmp_path / "export")
    for private in ("validmark", "testmark", "account-", tmp_path, causal_folders["gpt2"].parent):
        assert str(private).encode() in in_run and str(private).encode() not in in_export, private
    assert str(ROOT).encode() not in in_export
    assert sum(f"trainmark{number} asks 1 things".encode() in in_export for number in range(4)) == 2
    assert not list((tmp_path / "export").rglob("*.ckpt"))
    assert TrainedRun(tmp_path / "export").reply(contexts(run)) == replies(run, "knn")
    metadata = ModelCard.load(tmp_path / "export" / "README.md").data
    assert (metadata.license, metadata.base_model) == ("unknown", None)


def test_the_system_prompt_before_a_stored_greeting_is_not_exported(tmp_path):
    for split in ("train", "valid", "test"):
        roles = {"system": "Secret instruction", "assistant": f"Welcome to {split}", "user": "Hello"}
        chat = {"messages": [{"role": role, "content": text} for role, text in roles.items()]}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(chat))
    data = ["data=custom", f"data.root={tmp_path}", "data.turns=all"]
    run = train_here(tmp_path / "run", *data, "trainer.max_steps=1")
    export_run(run.path, tmp_path / "export", knn=True)
    stored_text = gzip.decompress(ExportFolder.inside(tmp_path / "export").corpus.read_bytes())
    assert b"Welcome" in stored_text and b"Secret" not in stored_text


def test_a_hub_id_opens_from_the_hubs_cache(export, learned_run, tmp_path, monkeypatch):
    """The cache is laid out as a download leaves it, with links from a snapshot to shared files."""
    repository, commit = tmp_path / "hub" / "models--someone--chat", "a" * 40
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for number, file in enumerate(filter(Path.is_file, export.rglob("*"))):
        link = repository / "snapshots" / commit / file.relative_to(export)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(file, repository / "blobs" / str(number)))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert TrainedRun("someone/chat").reply(contexts(learned_run)) == replies(learned_run, "knn")
    with pytest.raises(UserError, match=r"Cannot load a run folder or .* someone/other"):
        TrainedRun("someone/other")
    (tmp_path / "someone").mkdir()  # as `runs` is, when the user mistypes a run's name
    with pytest.raises(UserError, match="someone/chat is not a run folder"):
        TrainedRun("someone/chat")


def test_the_card_has_the_hubs_metadata_and_both_systems_scores(export, learned_run):
    card = ModelCard.load(export / "README.md")
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "license": "mit",
        "datasets": ["retort-demo"],
        "language": ["en"],
        "tags": ["dialogue", "retort", "knn-chat"],
    }
    for system in ("model", "knn"):
        scores = learned_run.read_scores()["systems"][system]["en-en"]["all"]
        assert f"| {system} | en-en | all | {scores['n']} | {scores['bleu2']:.2f} |" in card.text


def test_what_an_export_cannot_do_is_refused(export, learned_run, tmp_path):
    with pytest.raises(UserError, match="copy needs the training split"):
        TrainedRun(export, system="copy")
    with pytest.raises(UserError, match=r"ran with a different knn\.key_layer"):
        TrainedRun(export, "knn.key_layer=final")
    changed = ExportFolder.inside(Path(shutil.copytree(export, tmp_path / "changed")))
    changed.weights.write_bytes(changed.weights.read_bytes()[:-4] + b"\0\0\0\1")
    with pytest.raises(UserError, match="differs from this model in its weights"):
        TrainedRun(tmp_path / "changed").reply([["Hello"]])
    (changed.tokenizer / "extra").symlink_to(learned_run.config)
    with pytest.raises(UserError, match="outside the run"):
        TrainedRun(tmp_path / "changed")
    shutil.rmtree(changed.path)
    with pytest.raises(UserError, match="a model without a datastore"):
        TrainedRun(tmp_path / "changed")


def test_a_datastore_of_other_weights_is_not_exported(small_run, learned_run, tmp_path):
    run = copy_of(small_run, tmp_path / "run")
    shutil.copy(learned_run.best_checkpoint, run.best_checkpoint)
    with pytest.raises(UserError, match="differs from this model in its weights"):
        export_run(run.path, tmp_path / "export", knn=True)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("stored", ["format_6/finished", *for_release("format_1/tuned", "format_3/further")])
def test_a_run_of_an_earlier_release_exports(stored, tmp_path):
    run = RunFolder(ROOT / "tests" / "retort" / stored)
    export_run(run.path, tmp_path, knn=True)
    chats = contexts(run)[:5]
    task = TrainedRun(tmp_path).tasks[0]
    assert TrainedRun(tmp_path).reply(chats, task=task) == TrainedRun(run.path).reply(chats, task=task)


@pytest.mark.release
@pytest.mark.parametrize(
    "settings",
    [
        ["family=mt5", "data.tasks=zh-en,en-de", "knn=adaptive"],
        ["family=bart", "lora=default", "decode=sample", "knn.index=IVF4,Flat"],
    ],
)
def test_other_models_mixers_and_indexes_reply_as_in_their_runs(settings, tmp_path):
    family, *settings = settings
    base = save_small_model(family.removeprefix("family="), tmp_path / "base")
    run = train_here(tmp_path / "run", f"model.pretrained={base}", *settings)
    export_run(run.path, tmp_path / "export", knn=True)
    exported, trained, chats = TrainedRun(tmp_path / "export"), TrainedRun(run.path), contexts(run)[:8]
    for task in trained.tasks:
        assert exported.reply(chats, task=task) == trained.reply(chats, task=task)
        assert exported.explain(chats[0], task=task) == trained.explain(chats[0], task=task)
    assert str(tmp_path).encode() not in all_bytes(tmp_path / "export")
