"""Out to another tool with `retort examples`, and back with `retort import`."""

import gzip
import json
import subprocess
import sys

import pytest

from datamodules.corpora import dailydialog
from datamodules.dialogue import ReadRequest
from datamodules.example_files import ExampleFile
from datamodules.examples import Examples
from datamodules.references import read_references
from datamodules.settings import Task
from evaluation.counts import score_replies
from evaluation.predictions import read_predictions
from evaluation.scores.perplexity import LIKELIHOODS
from retort.commands.outside import examples, import_
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.targets import read_corpus
from retort.launch.importing import import_config
from retort.launch.planning import Job
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import eval_here, replies, resume_here, run_here, train_here

DATA = ["data.tasks=en-en", "data.limit=12"]


def listed(*settings):
    return [json.loads(line) for line in command_output(examples, *DATA, *settings).splitlines()]


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def rows():
    return [row | {"reply": f"{row['reference'].split()[0]} {number}"} for number, row in enumerate(listed())]


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)

    def run(name, content, *settings):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        folder = RunFolder(tmp_path / f"{name}-run")
        command_output(import_, tmp_path / name, *DATA, f"run_dir={folder.path}", *settings)
        return folder

    return run


def test_a_runs_own_replies_get_the_runs_own_scores_and_a_row_beside_it(tmp_path, rows, learned_run):
    run = learned_run
    tested = read_predictions(run.predictions("model"))
    assert [(own.id, own.context, own.novel) for own in tested] == [
        (own["id"], own["context"], own["novel"]) for own in rows
    ]
    folder = RunFolder(tmp_path / "outside")
    shown = command_output(
        import_,
        run.predictions("model"),
        *DATA,
        "data.labels=false",
        "model.name=theirs",
        f"run_dir={folder.path}",
    )
    ours, theirs = (read_json(own.metrics)["systems"] for own in (run, folder))
    assert all(scores.pop(name) for scores in ours["model"]["en-en"].values() for name in LIKELIHOODS)
    del ours["knn"]
    assert ours == theirs
    assert (
        "copy" in shown
        and "theirs" in folder.report.read_text()
        and "optim.lr" not in folder.report.read_text()
    )
    assert compared(run.path, folder.path)["en-en", "all", "theirs", "bleu2"]["p"] == "1.0"
    stages = folder.read_record()["stages"]
    assert resume_here(folder).read_record()["stages"] == stages
    for use in (lambda: TrainedRun(folder.path), lambda: eval_here(folder.path, tmp_path / "e")):
        with pytest.raises(UserError, match="imported replies and no model"):
            use()


def test_each_form_of_file_gives_the_same_replies(imported, rows, tmp_path):
    texts = [row["reply"] for row in rows]
    forms = {
        "windows.txt": ("\r\n".join(texts) + "\r\n\r\n").encode("utf-16"),
        "shuffled.JSONL.gz": gzip.compress(lines_of(rows[::-1]).encode()),
        "no ids.out": lines_of({"generated_text": text} for text in texts),
        "table.csv": "ID;Generated text\n" + "".join(f'{row["id"]};"{row["reply"]}"\n' for row in rows[::-1]),
        "lists.jsonl": lines_of(
            {"reference": ["Oh.", row["reference"]], "reply": row["reply"]} for row in rows
        ),
        "array.jsonl": json.dumps(rows, indent=1),
        "list.json": json.dumps(texts, indent=1),
    }
    run = imported("table.csv", forms.pop("table.csv"))
    assert replies(run) == texts
    test = open_run(run.path).examples["test"]
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        assert ExampleFile(tmp_path / name).replies(test) == texts


def test_an_import_is_an_ordinary_job_that_reads_its_file_again_after_a_change(tmp_path, without_report):
    file = tmp_path / "hyp.txt"
    settings = parse_overrides([*DATA, "model.name=theirs", f"run_dir={tmp_path / 'run'}"])
    values = import_config(file, settings, None) | {"resume": True}
    file.write_text("Yes\n" * 60)
    run = run_here(Job(values))
    assert set(replies(run)) == {"Yes"} and "fit" not in run.read_record()["stages"]
    kept = run.predictions("copy").stat().st_mtime_ns
    file.write_text("No\n" * 60)
    assert set(replies(run_here(Job(values)))) == {"No"}
    assert run.predictions("copy").stat().st_mtime_ns == kept


@pytest.mark.release
def test_an_import_loads_no_torch(tmp_path):
    (tmp_path / "hyp.txt").write_text("Yes\n" * 60)
    program = (
        "import sys; from pathlib import Path; from retort.launch.importing import import_replies\n"
        "import_replies(Path('hyp.txt'), {'data.tasks': 'en-en', 'data.limit': '12'}, None, False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.txt", lambda rows: "Hi\n" * 59, r"59 entries for 60 .* ends before example 11:\d+ of en-en"),
        ("a.txt", lambda rows: "Hi\n" * 61, r"first extra one is at .*a\.txt, line 61"),
        ("a.txt", lambda rows: "Hi\n" * len(listed("data.turns=hdld")), "data.turns=hdld"),
        ("a.txt", lambda rows: "", "is empty"),
        ("a.csv", lambda rows: "id,answer\n0:1,Hi\n", "line 2 has none of the keys"),
        ("a.jsonl", lambda rows: lines_of(rows[2:]), "no reply to example 0:1 of en-en, nor to 1 more"),
        ("a.jsonl", lambda rows: lines_of([*rows, rows[1]]), r"line 61 repeats example 0:2 .* line 2"),
        (
            "a.jsonl",
            lambda rows: lines_of([rows[0] | {"id": "99:1"}]),
            "line 1 matches no example: en-en has no test example 99:1",
        ),
        (
            "a.jsonl",
            lambda rows: lines_of([rows[0] | {"reference": "Other."}]),
            "line 1 has a different reference",
        ),
        (
            "a.jsonl",
            lambda rows: lines_of([*rows[:-1], rows[-1] | {"reply": None}]),
            "line 60: the reply must be text",
        ),
        (
            "a.jsonl",
            lambda rows: lines_of({"response": row["reference"], "generated_text": "Hi"} for row in rows),
            "line 1 has response and generated_text",
        ),
        (
            "a.jsonl",
            lambda rows: lines_of({"reference": row["reference"], "reply": "Hi"} for row in rows[::-1]),
            "line 1 has a different reference from example 0:1 .* a different order",
        ),
        (
            "a.jsonl",
            lambda rows: lines_of(row | {"reference": ["Other."]} for row in rows),
            "a different reference",
        ),
        ("a.jsonl", lambda rows: lines_of([rows[0], {"reply": "Hi"}]), "line 2 has no id"),
        (
            "a.jsonl",
            lambda rows: lines_of(listed()),
            "line 1 has none of the keys prediction, predict, reply",
        ),
        ("a.jsonl", lambda rows: lines_of(rows)[:-9], "line 60: not valid JSON"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_leaves_no_folder(
    imported, rows, tmp_path, name, make, message
):
    with pytest.raises(UserError, match=message):
        imported(name, make(rows))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_several_tasks_need_their_names_and_get_the_share_in_the_wrong_language(imported):
    tasks = "data.tasks=de-en,de-de"
    records = [row | {"reply": row["context"][-1]} for row in listed(tasks)]
    scores = read_json(imported("a.jsonl", lines_of(records), tasks).metrics)["systems"]["model"]
    assert scores["de-en"]["all"]["wrong_language"] > 90 and scores["de-de"]["all"]["wrong_language"] < 3
    with pytest.raises(UserError, match="has no task"):
        imported("b.jsonl", lines_of([{"id": "0:1", "reply": "Hi"}]), tasks)
    swapped = sorted(records, key=lambda row: row["task"] == records[0]["task"])
    with pytest.raises(UserError, match="has a different task"):
        imported("d.jsonl", lines_of({"task": row["task"], "reply": "Hi"} for row in swapped), tasks)
    with pytest.raises(UserError, match=r"does not accept optim\.lr"):
        imported("c.jsonl", lines_of(records), "optim.lr=1")


@pytest.mark.release
def test_files_of_one_name_are_different_systems_unless_they_are_named_as_one(imported):
    def trained_rows(*settings):
        runs = [
            imported(f"{len(settings)}{n}/hyp.txt", f"Yes {n}\n" * 60, f"seed={n}", *settings).path
            for n in (1, 2)
        ]
        return {
            (line["system"][:3], line["runs"])
            for line in compared(*runs).values()
            if line["kind"] == "trained"
        }

    assert (trained_rows(), trained_rows("model.name=one")) == ({("hyp", "1")}, {("one", "2")})


def test_each_form_of_references_gives_the_same_ones(tmp_path, rows):
    def read(name, content):
        (tmp_path / name).write_text(content)
        return read_corpus(
            compose_config(parse_overrides([*DATA, f"data.references={tmp_path / name}"]))
        ).references

    expected = {"en-en": {row["id"]: [row["reply"], "Well."] for row in rows}}
    assert (
        read("tabs.tsv", "\n".join(f"{row['reference'].upper()}\t{row['reply']}\t\tWell." for row in rows))
        == expected
    )
    assert (
        read("ids.jsonl", lines_of({"id": row["id"], "references": [row["reply"], "Well."]} for row in rows))
        == expected
    )
    dialogues = {}
    for row in rows:
        turns = dialogues.setdefault(row["id"].partition(":")[0], [{"text": row["context"][0].lower()}])
        turns[-1]["responses"] = ["the corpus 's own", row["reply"], "Well."]
        turns.append({"text": row["reference"]})
    assert (
        read("gupta.json", lines_of({"dialogue": turns} for turns in reversed(dialogues.values())))
        == expected
    )
    with pytest.raises(UserError, match="has no extra reference for any test example"):
        read("other.json", lines_of([{"dialogue": [{"text": "Hi", "responses": ["a", "b"]}, {"text": "a"}]}]))


def test_guptas_file_gives_every_test_example_further_references(corpora):
    test = dailydialog.read(ReadRequest(corpora / "dailydialog", ("en",))).splits["test"]
    cut = Examples.cut(test, [Task("en", "en")], "all")
    found = read_references(corpora / "dailydialog-eval" / "gupta" / "multireftest.json", cut)["en-en"]
    assert len(found) == len(cut) == 6740 and found["0:1"][1] == "sure how much ?"


@pytest.mark.release
def test_further_references_reach_a_run_an_eval_and_all_the_runs_of_a_comparison(
    tmp_path, rows, imported, shared_run, without_report
):
    (tmp_path / "more.txt").write_text("\n".join(row["reply"] for row in rows))
    more = f"data.references={tmp_path / 'more.txt'}"
    plain, own = shared_run("knn=none"), train_here(tmp_path / "own", "knn=none", more)
    again = eval_here(plain.path, tmp_path / "again", more)
    outside = imported("replies.txt", "\n".join(row["reply"] for row in rows))
    (tmp_path / "more.txt").unlink()  # a run keeps them
    resume_here(own)
    moved = eval_here(again.path, tmp_path / "moved", "decode.seed=0")
    expected = score_replies(
        replies(plain, "parrot"), [[row["reference"], row["reply"]] for row in rows], "en"
    )
    for run in (own, again, moved):
        metrics = read_json(run.metrics)
        assert (
            metrics["systems"]["parrot"]["en-en"]["all"]["bleu1"] == expected["bleu1"]
            and "nrefs:2" in metrics["signature"]
        )
    assert read_json(eval_here(own.path, tmp_path / "none", "data.references=null").metrics) == read_json(
        plain.metrics
    )
    assert compared(outside.path, own.path)["en-en", "all", "replies", "f1_word"]["score"] == "100.0"


def test_a_readers_option_cannot_take_the_name_of_that_setting():
    with pytest.raises(UserError, match=r"data\.references is one of Retort's settings"):
        compose_config({"data.reader": "tests.retort.ideas.read_counting"})
