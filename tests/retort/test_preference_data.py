"""Runs that train on `data.preferences`, or on a corpus with rejected replies."""

import json
import shutil

import numpy as np
import pytest

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import SPLITS, Corpus
from datamodules.settings import DataSettings
from retort.commands.audit import audit
from retort.commands.outside import examples
from retort.experiment import build
from retort.launch.other_corpus import with_other_test_split
from retort.pipeline.stages.prepare import Corpora
from retort.run.ancestry import origin_of
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.origin import describe_data
from retort.tracking.privacy import has_public_text
from retort_core.errors import UserError
from tests.datamodules.test_pair_leaks import chat, subsets, words, write_pairs
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import ROOT, SMALL, copy_of, curves, resume_here, small_job, train_here

pytestmark = pytest.mark.usefixtures("without_report")

PAIRS = [([f"Question {number}?"], words(f"c{number}", 5), words(f"r{number}", 5)) for number in range(20)]


@pytest.fixture(scope="module")
def tuned(small_run, tmp_path_factory):
    """`small_run`, trained further on pairs."""
    folder = tmp_path_factory.mktemp("tuned")
    settings = [f"data.preferences={write_pairs(folder / 'pairs.jsonl', PAIRS)}", "trainer.max_steps=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return train_here(folder / "run", f"model.pretrained={small_run.path}", *settings)


def test_a_run_on_pairs_keeps_the_corpus_for_testing_baselines_and_the_datastore(small_run, tuned):
    for system in ("copy", "random", "constant"):
        assert tuned.predictions(system).read_bytes() == small_run.predictions(system).read_bytes()
    stores = [np.fromfile(run.datastore("en") / "tokens.bin", np.uint8) for run in (small_run, tuned)]
    np.testing.assert_array_equal(*stores)
    parent, child = open_run(small_run.path), open_run(tuned.path)
    assert origin_of(child).training_hash != origin_of(parent).training_hash
    assert has_public_text(parent) and not has_public_text(child)


def test_any_method_trains_on_the_pairs_and_has_tokens_and_room_for_both_replies(tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", [(*pair[:2], f"{words('long', 80)} ☃") for pair in PAIRS])
    _, data = build(*SMALL, f"data.preferences={path}")
    batches = [batch for step in data.train_dataloader().epoch(0) for batch in step.batches]
    trained = data.tokenizer.decode([ids for batch in batches for ids in batch.forward.target.rows()])
    assert len(trained) == len(data.examples["train_pairs"]) and set(trained) < {pair[1] for pair in PAIRS}
    assert {(batch.split, batch.rejected) for batch in batches} == {("train_pairs", None)}
    batch = next(iter(data.pairs("valid")))
    assert batch.split == "valid_pairs"
    assert data.tokenizer.decode(batch.rejected.target.rows())[0] == f"{words('long', 80)} ☃"


def test_later_runs_and_other_test_sets_are_audited_against_both_replies(tuned, tmp_path):
    run = open_run(tuned.path)
    pair = run.corpus.splits["train_pairs"][0]
    held_out = [
        (["a"], pair.texts("en")[-1], "No."),
        (["b"], pair.rejected, "No."),
        (["c"], words("new"), "No."),
    ]
    for split in ("valid", "test"):
        write_pairs(tmp_path / f"{split}.jsonl", held_out)
    write_pairs(tmp_path / "train.jsonl", [(["d"], words("other"), "No.")])
    settings = ["data=custom", f"data.root={tmp_path}"]
    counts = json.loads(command_output(audit, *settings, f"model.pretrained={tuned.path}", "--json"))[
        "splits"
    ]
    assert (counts["test"]["leaked_dialogues"], counts["test"]["rejected_replies"]) == (2, 3)
    other = with_other_test_split(run, small_job(tmp_path / "unused", *settings).values)
    assert subsets(other, "test") == ["leaked", "leaked", "novel"]
    assert other.splits["test"][0].rejected == "No." and pair in other.splits["train_pairs"]


def test_examples_prints_the_rejected_replies(tuned):
    setting = f"data.preferences={tuned.path.parent / 'pairs.jsonl'}"
    lines = command_output(examples, *SMALL, setting, "--split", "valid_pairs").splitlines()
    printed = [(line["context"], line["reference"], line["rejected"]) for line in map(json.loads, lines)]
    assert printed and all(pair in PAIRS for pair in printed)


def test_a_changed_rejected_reply_counts_as_changed_data(tuned, tmp_path):
    changed = [(*PAIRS[0][:2], "Another."), *PAIRS[1:]]
    paths = [
        write_pairs(tmp_path / name, pairs) for name, pairs in (("a.jsonl", PAIRS), ("b.jsonl", changed))
    ]
    jobs = [
        small_job(tmp_path / "unused", "data=custom", f"data.root={path}", "data.limit=null")
        for path in paths
    ]
    assert Corpora().hash(jobs[0].values) != Corpora().hash(jobs[1].values)
    run = copy_of(tuned, tmp_path / "run")
    run.config.write_text(run.config.read_text().replace(str(tuned.path.parent / "pairs.jsonl"), paths[1]))
    with pytest.raises(UserError, match=r"The content of data\.preferences=.* has changed"):
        resume_here(run)


def record_with(rejected):
    corpus = Corpus({split: [chat("Tea?", "Yes.", rejected=rejected)] for split in SPLITS})
    return {"stages": {}, "data": describe_data(AuditedCorpus.audit(corpus, DataSettings()), "all")}


def test_exports_whose_rejected_replies_differ_have_different_training_data(tuned):
    def training_hash(rejected):
        run = open_run(tuned.path)
        run.record["data"] = record_with(rejected)["data"]
        return origin_of(run).training_hash

    assert len({training_hash(rejected) for rejected in ("No.", "No.", "Never.", None)}) == 3


def test_runs_whose_rejected_replies_differ_are_not_seeds_of_one_method():
    def fingerprint(rejected):
        return Fingerprint.recorded(record_with(rejected))

    assert fingerprint("No.").is_same_method(fingerprint("No."))
    assert not any(fingerprint("No.").is_same_method(fingerprint(other)) for other in ("Never.", None))


def test_a_run_of_a_release_that_ignored_rejected_replies_resumes_from_its_stored_corpus(
    tmp_path, monkeypatch
):
    run = RunFolder(shutil.copytree(ROOT / "tests" / "retort" / "format_4" / "unfinished", tmp_path / "run"))
    corpus, steps = open_run(run.path).stored_corpus, len(curves(run))
    monkeypatch.chdir(tmp_path)  # the stored run's data.root is a relative path
    write_pairs(tmp_path / open_run(run.path).values["data"]["root"], PAIRS)
    resume_here(run)
    assert open_run(run.path).corpus.splits == corpus.splits and len(curves(run)) > steps
