"""A model's earlier training data counts as seen, whether it comes through a run or through an export."""

import json
import shutil

import pytest

from datamodules.audit.audited import AuditedCorpus
from retort.commands.audit import audit
from retort.commands.exporting import export_run
from retort.launch.planning import evaluation_job
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from tests.retort.fitted_runs import fit_here
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import train_here
from tests.retort.test_leaks import chats, notes, own_corpus, reworded, subsets

pytestmark = pytest.mark.usefixtures("without_report")

SEEN = chats("seen")
HELD_OUT = [SEEN[0], reworded(SEEN[1]), *chats("fresh", 2)]
QUICK = ["knn=none", "trainer.max_steps=1", "decode.max_tokens=2"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The settings of the parent's corpus, and of another one whose held-out dialogues the parent saw."""
    folder = tmp_path_factory.mktemp("data")
    return {
        "same": own_corpus(folder / "same", train=SEEN, valid=chats("b", 2), test=chats("c", 2)),
        "other": own_corpus(folder / "other", train=chats("other"), valid=HELD_OUT, test=HELD_OUT),
    }


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return train_here(tmp_path_factory.mktemp("trained"), *data["same"], *QUICK)


@pytest.fixture
def parent(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path / "cache"))
    return RunFolder(shutil.copytree(trained.path, tmp_path / "private-project" / "parent"))


@pytest.fixture
def export(parent, tmp_path):
    export_run(parent.path, tmp_path / "export")
    return tmp_path / "export"


def leaked_and_novel(settings, pretrained):
    output = command_output(audit, *settings, f"model.pretrained={pretrained}", "--json")
    counts = json.loads(output)["splits"]["test"]
    return counts["leaked_dialogues"], counts["novel_dialogues"]


def test_a_run_from_an_export_is_audited_against_the_exported_run(data, export, tmp_path):
    moved = export.rename(tmp_path / "moved")
    child = fit_here(tmp_path / "child", *data["other"], *QUICK, f"model.pretrained={moved}")
    assert subsets(AuditedCorpus.load(child.corpus), "test") == ["leaked", "clean", "novel", "novel"]
    assert "unknown" not in notes(child)


def test_an_export_names_its_run_but_holds_no_path_and_no_dialogue(export, tmp_path):
    assert json.loads((export / "config.json").read_text())["retort"]["run"] == "parent"
    content = b"".join(file.read_bytes() for file in export.iterdir())
    for private in ("private-project", tmp_path.name, SEEN[0].partition(" __eou__")[0]):
        assert private.encode() not in content


@pytest.mark.parametrize("loss", ["deleted", "replaced", "on another machine"])
def test_without_the_exported_run_only_the_same_data_has_novel_dialogues(
    data, parent, export, tmp_path, loss
):
    if loss == "deleted":
        shutil.rmtree(parent.path)
    elif loss == "replaced":
        parent.update_record(data=parent.read_record()["data"] | {"hashes": {"train": "0" * 64}})
    else:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert leaked_and_novel(data["other"], export) == (0, 0)
    assert leaked_and_novel(data["same"], export) == (0, 2)


@pytest.mark.release
def test_a_lost_corpus_leaves_nothing_novel_in_any_descendant(data, parent, tmp_path):
    parent.corpus.unlink()
    assert leaked_and_novel(data["same"], parent.path) == (0, 2)
    child = train_here(tmp_path / "child", *data["other"], *QUICK, f"model.pretrained={parent.path}")
    assert subsets(AuditedCorpus.load(child.corpus), "test") == ["clean"] * 4
    assert "no dialogue is called novel" in notes(child)

    (tmp_path / "new.txt").write_text("\n".join(chats("new", 2)))
    elsewhere = evaluation_job(child.path, {"data": "custom", "data.root": str(tmp_path / "new.txt")}, "")
    assert subsets(elsewhere.corpus, "test") == ["clean"] * 2
    # The child's own data matches, but its hash must not vouch for the parent's.
    export_run(child.path, tmp_path / "export")
    shutil.rmtree(child.path)
    assert leaked_and_novel(data["other"], tmp_path / "export") == (0, 0)


def test_an_untrained_run_passes_on_the_data_that_it_shares_with_its_parent(data, parent, tmp_path):
    settings = [*data["same"], *QUICK, "trainer.max_steps=0", f"model.pretrained={parent.path}"]
    untrained = fit_here(tmp_path / "untrained", *settings)
    assert leaked_and_novel(data["other"], untrained.path) == (1, 2)


def test_an_exports_record_is_never_taken_for_a_path(data, parent, export):
    config = json.loads((export / "config.json").read_text())

    def audited_with(record):
        (export / "config.json").write_text(json.dumps(config | {"retort": record}))
        return leaked_and_novel(data["other"], export)

    assert audited_with({"run": str(parent.path), "training_hash": "0" * 64}) == (0, 0)
    for record in ({"training_hash": "../../private-project"}, {}, "parent"):
        with pytest.raises(UserError, match=r"config\.json is damaged"):
            audited_with(record)


def test_an_export_that_was_downloaded_from_the_hub_is_audited_too(data, export, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--chatbot", "a" * 40
    shutil.copytree(export, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert leaked_and_novel(data["other"], "someone/chatbot") == (1, 2)
