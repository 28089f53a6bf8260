import json

import numpy as np
import pytest

from datamodules.audit.audited import AuditedCorpus
from evaluation.predictions import read_predictions
from retort.config.overrides import parse_overrides
from retort.launch.additions import addition_job
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import remove
from retrieval.datastore import Datastore
from tests.marks import for_release
from tests.retort.real_runs import eval_here, run_here, train_here

QUESTION, ANSWER = "Where is the old lighthouse?", "Past the second pier."
COPYING = ["knn.k=1", "knn.weight=1", "knn.temperature=1", "knn.index=exact", "decode.max_tokens=40"]

pytestmark = pytest.mark.usefixtures("without_report")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        settings = ["data.tasks=en-en,de-zh", "data.turns=hdld", "data.limit=5", *COPYING]
        return train_here(tmp_path_factory.mktemp("base") / "run", *settings)


def job(run, folder, text, *settings, task="en-en", translation=None, name="new.txt"):
    (folder / name).write_text(text)
    if translation is not None:
        (folder / "translated.txt").write_text(translation)
    overrides = parse_overrides([f"run_dir={folder / 'added'}", "trainer.accelerator=cpu", *settings])
    return addition_job(run.path, folder / name, task, translation and folder / "translated.txt", overrides)


def contents(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_an_added_dialogue_changes_the_reply_and_is_its_evidence(run, tmp_path):
    before = contents(run)
    table = f"chat,said\n1,{QUESTION}\n1,{ANSWER}\n"
    columns = ["data.dialogue_column=chat", "data.text_column=said"]
    added = run_here(job(run, tmp_path, table, *columns, name="new.csv"))
    assert TrainedRun(run.path).reply([[QUESTION]], task="en-en") != [ANSWER]
    explanation = TrainedRun(added.path).explain([QUESTION], task="en-en")
    assert explanation.reply == ANSWER
    assert {
        (origin.dialogue, origin.response) for token in explanation.tokens for origin in token.origins
    } == {(5, ANSWER)}
    assert contents(run) == before
    assert len(Datastore(added.datastores / "zh")) == len(Datastore(run.datastores / "zh"))


@pytest.mark.release
def test_a_translated_addition_equals_a_store_built_afresh_even_if_its_stage_runs_twice(run, tmp_path):
    addition = job(run, tmp_path, "Wo? __eou__ Da.", task="de-zh", translation="哪里？ __eou__ 那里。")
    added = run_here(addition)
    stages = added.read_record()["stages"]
    added.update_record(stages={name: stages[name] for name in ("prepare", "fit", "datastore")})
    addition.parent, addition.values["resume"] = None, True
    run_here(addition)
    assert TrainedRun(added.path).reply([["Wo?"]], task="de-zh") == ["那里。"]

    extended = Datastore(added.datastores / "zh")
    remove(added.datastores)
    afresh = Datastore(eval_here(added.path, tmp_path / "afresh").datastores / "zh")
    ours, theirs = (np.lexsort(store.origins.T) for store in (extended, afresh))
    assert len(ours) > len(Datastore(run.datastores / "zh"))
    np.testing.assert_array_equal(extended.origins[ours], afresh.origins[theirs])
    np.testing.assert_array_equal(extended.tokens[ours], afresh.tokens[theirs])
    np.testing.assert_allclose(extended.keys[ours], afresh.keys[theirs], atol=4e-3)


@pytest.mark.parametrize("copies", [1, *for_release(25)])  # so many that its phrases are stock
def test_adding_a_test_dialogue_marks_it_leaked(run, tmp_path, copies):
    corpus = AuditedCorpus.load(run.corpus)
    number = next(number for number in range(5) if number not in corpus.leaked["test"])
    copied = json.dumps(corpus.splits["test"][number].utterances["en"])
    added = run_here(job(run, tmp_path, f"{copied}\n" * copies, name="new.jsonl"))
    leaked = {int(row.id.split(":")[0]) for row in read_predictions(added.predictions("knn")) if row.leaked}
    assert leaked == {number, *corpus.leaked["test"]}
    assert added.read_record()["data"]["notes"][-1].endswith("leaked because of them: 1.")


@pytest.mark.parametrize(
    ("text", "settings", "arguments", "message"),
    [
        ("a __eou__ b", ["knn=none"], {}, "knn=tuned"),
        ("a __eou__ b", ["knn.tasks=de-zh"], {}, "keeps en-en out"),
        ("a __eou__ b", ["model.width=8"], {}, r"model\.width"),
        ("a __eou__ b", [], {"task": None}, "--task"),
        ("a __eou__ b", [], {"task": "de-zh"}, "--translation"),
        ("a __eou__ b", [], {"translation": "c __eou__ d"}, "cross-lingual"),
        ("a __eou__ b", [], {"task": "de-zh", "translation": "c __eou__ d __eou__ e"}, "Dialogue 1 of"),
        (
            "a __eou__ b",
            [],
            {"task": "de-zh", "translation": "c __eou__ d\ne __eou__ f"},
            "numbers of dialogues are 1 and 2",
        ),
        ("a __eou__", [], {}, r"new\.txt holds no response"),
    ],
)
def test_a_bad_addition_is_refused_before_a_folder_is_made(run, tmp_path, text, settings, arguments, message):
    with pytest.raises(UserError, match=message):
        job(run, tmp_path, text, *settings, **arguments)
    assert not (tmp_path / "added").exists()
