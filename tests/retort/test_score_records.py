"""A run's score records, the stages that publish into them, and `retort measure` as such stages."""

import csv
import gzip
import json
import math
import shutil
from dataclasses import replace
from statistics import fmean

import pytest

from evaluation.counts import score_replies
from evaluation.predictions import read_predictions
from evaluation.scores.baselines import BASELINES
from evaluation.scores.subsets import TaskDialogues
from retort.commands.measure import measure
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.origin import PRETRAINING_NOTE
from retort.run.publishing import Scores
from retort.run.results import Results
from retort.run.score_record import ScoreRecord
from retort.studies.kept import kept_baselines, read_kept
from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from tests.evaluation.made_up_replies import made_up_predictions
from tests.retort.made_up_metrics import Letters
from tests.retort.made_up_runs import command_output, compared, made_up_run
from tests.retort.real_runs import ROOT, copy_of, eval_here, resume_here
from tests.retort.small_studies import results, study_file, study_here

pytestmark = pytest.mark.usefixtures("without_report")

LETTERS = f"metrics.letters._target_={Letters.__module__}.Letters"
STORED = ROOT / "tests" / "retort"


def records(run):
    return Results(open_run(run.path)).records


def warnings(run, system="model"):
    return {warning.kind: warning for warning in records(run)[system].warnings}


def test_each_system_has_a_record_that_gives_its_scores_again(small_run):
    stored = read_json(small_run.metrics)["systems"]
    assert list(stored) == ["model", "knn", *BASELINES]
    for system in stored:
        record, rows = (
            ScoreRecord.read(small_run.score_record(system)),
            read_predictions(small_run.predictions(system)),
        )
        task, novel = record.tasks["en-en"], [row for row in rows if row.novel]
        counted = record.counts("en-en", {}).of_subset(task.dialogues, "novel").scores()
        expected = score_replies([row.prediction for row in novel], [row.reference for row in novel], "en")
        assert {name: counted[name] for name in expected} == pytest.approx(expected)
        assert counted == stored[system]["en-en"]["novel"] == task.scores["novel"]
        assert record.is_main == (system == "knn")


def test_a_record_holds_no_text_and_no_path(small_run, tmp_path):
    run = copy_of(small_run, tmp_path / "run")
    command_output(measure, run.path, LETTERS, "--config-dir", tmp_path)
    for system in ("knn", "copy"):
        text = gzip.decompress(run.score_record(system).read_bytes()).decode()
        rows = read_predictions(run.predictions(system))
        assert not any(line in text for row in rows for line in (*row.context, row.reference))
        assert '"/' not in text and str(tmp_path.parents[1]) not in text and '"letters"' in text


def test_a_damaged_record_is_named_and_a_deleted_one_is_made_again(small_run, tmp_path):
    run = copy_of(small_run, tmp_path / "run")
    content = json.loads(gzip.decompress(run.score_record("knn").read_bytes()))
    content["tasks"]["en-en"]["dialogues"]["sizes"].pop()
    run.score_record("knn").write_bytes(gzip.compress(json.dumps(content).encode()))
    with pytest.raises(UserError, match=r"knn\.json\.gz is damaged"):
        records(run)
    run.score_record("knn").unlink()
    assert records(run)["knn"].tasks["en-en"].scores == records(small_run)["knn"].tasks["en-en"].scores


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    settings = {"knn": "none", "stages.openings._target_": f"{Letters.__module__}.Openings"}
    claim = {"better": "parrot", "than": "Mine", "in": "opening", "subset": "all"}
    file = study_file(folder, settings=settings, seeds=[0, 1], rows={"Mine": {}}, claims=[claim])
    study_here(file, folder / "out")
    return folder / "out"


def test_a_stages_score_of_whole_dialogues_reaches_metrics_tables_and_claims(study):
    runs = [RunFolder(study / "runs" / "Mine" / f"seed={seed}") for seed in (0, 1)]

    def opening(run, system):
        firsts = [row for row in read_predictions(run.predictions(system)) if row.id.endswith(":1")]
        assert len(firsts) == 12
        return fmean(len(row.prediction) for row in firsts[:11])

    stored = read_json(runs[0].metrics)
    assert stored["systems"]["model"]["en-en"]["all"]["opening"] == pytest.approx(opening(runs[0], "model"))
    assert stored["metrics"]["opening"]["title"] == "Opening"
    assert "opening" not in stored["systems"]["copy"]["en-en"]["all"]
    mine = fmean(opening(run, "model") for run in runs)
    for line in (
        results(study)["en-en", "all", "Mine", "opening"],
        compared(*(run.path for run in runs))["en-en", "all", "tiny", "opening"],
    ):
        assert float(line["low"]) < float(line["score"]) == pytest.approx(mine)
    (claim,) = csv.DictReader((study / "claims.csv").read_text().splitlines())
    assert float(claim["gap"]) == pytest.approx(opening(runs[0], "parrot") - mine) and claim["p"]
    assert warnings(runs[0])["sample"].text == "Only eleven dialogues were held."


def test_kept_scores_are_copies_of_the_records_and_equal_baselines_share_a_file(study):
    for seed in (0, 1):
        run = RunFolder(study / "runs" / "Mine" / f"seed={seed}")
        kept = read_kept(study / "scores" / "Mine" / f"seed={seed}.json.gz")
        assert replace(kept, run_fingerprint=None) == ScoreRecord.read(run.score_record("model"))
        for name, file in kept.baselines.items():
            assert (study / "scores" / file).read_bytes() == run.score_record(name).read_bytes()
    shared = sorted(path.name.partition("-")[0] for path in (study / "scores").glob("*.gz"))
    assert shared == ["constant", "copy", "parrot", "random", "random"]


@pytest.mark.parametrize(
    "path",
    [
        STORED / "format_5/study/scores/kNN/seed=0.json.gz",
        STORED / "scores_of_0_4_0/scores/HDLD/seed=0.json.gz",
    ],
)
def test_kept_scores_of_earlier_formats_give_the_scores_that_they_stored(path):
    record = read_kept(path)
    for one in (record, *kept_baselines(record, path.parents[1]).values()):
        task = one.tasks["en-en"]
        for subset, counted in one.counts("en-en", {}).subset_scores(task.dialogues).items():
            assert "bleu2" in counted and counted == pytest.approx(
                {name: task.scores[subset][name] for name in counted}
            )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bleu2", "model", [1] * 4), "name must be an identifier that no built-in score uses"),
        (("mine", "modle", [1] * 4), "must be one of model, copy, not modle"),
        (("mine", "model", [1] * 3), "number of values of mine must be 4, not 3"),
        (("mine", "model", [1, 1, 1, math.nan]), "finite number from 0 to 2, not nan"),
        (("mine", "model", [1, 1, 1, "1"]), "finite number from 0 to 2, not 1"),
        (("mine", "model", [1, 1, 1, 3]), "from 0 to 2, not 3"),
        (("mine", "model", [1, 1], [0, 4]), "distinct numbers from 0 to 3"),
        (("taken", "model", [1, 1], [0, 2]), "taken needs the same rows and options for every system"),
    ],
)
def test_a_stage_that_publishes_bad_scores_is_told_why(arguments, message):
    scores = Scores(dict.fromkeys(["model", "copy"], made_up_predictions(4, 0)[:4]))
    scores.add("taken", "copy", [1, None], [0, 1], value_range=(0, 2))
    with pytest.raises(UserError, match=message):
        scores.add(*arguments, value_range=(0, 2))


def test_measure_needs_no_model_and_is_reused_and_kept_by_a_resume(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Letters, "scored", [])
    run, away = copy_of(small_run, tmp_path / "run"), tmp_path / "away"
    away.mkdir()
    for part in ("checkpoints", "datastore", "tokenizer"):
        (run.path / part).rename(away / part)
    before = read_json(run.metrics)
    for _ in range(2):
        command_output(measure, run.path, LETTERS)
    assert len(Letters.scored) == len(before["systems"])

    after = read_json(run.metrics)
    for part in away.iterdir():
        part.rename(run.path / part.name)
    assert read_json(resume_here(run).metrics) == after and len(Letters.scored) == len(before["systems"])
    letters = fmean(len(row.prediction) for row in read_predictions(run.predictions("knn")))
    assert after["systems"]["knn"]["en-en"]["all"] == before["systems"]["knn"]["en-en"]["all"] | {
        "letters": pytest.approx(letters)
    }
    assert {key: after[key] for key in before if key != "systems"} | {"systems": before["systems"]} == before


def test_measure_keeps_an_old_runs_metrics_and_imports_none_of_its_code(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "format_2" / "latent", tmp_path / "run"))
    before = compared(run.path)
    command_output(measure, run.path, LETTERS)  # without the --config-dir that has the run's modules
    after = compared(run.path)
    assert {cell: after[cell] for cell in before} == before
    assert {"questions", "letters"} <= {metric for *_, metric in after}


def test_a_note_counts_the_ungraded_replies_of_a_metric_that_is_not_tested(tmp_path):
    run = made_up_run(tmp_path, dialogues=2, edit=lambda row: replace(row, prediction=f"{row.id} no"))
    text = command_output(measure, run.path, f"metrics.grade._target_={Letters.__module__}.UntestedGrade")
    count = len(read_predictions(run.predictions("model")))
    assert f"{count} of {count} replies from model" in " ".join(text.split())


def test_warnings_name_unknown_pretraining_data_and_few_distinct_replies(tmp_path):
    assert not warnings(made_up_run(tmp_path / "plain"))
    run = made_up_run(
        tmp_path / "stock",
        notes=[PRETRAINING_NOTE],
        edit=lambda row: replace(row, prediction="w1 " * (len(row.reference) % 3)),
    )
    found = warnings(run)
    assert (
        found["pretraining"].text == PRETRAINING_NOTE
        and "only 3 distinct replies" in found["repetition"].text
    )
    assert not warnings(run, "constant")


def test_warnings_name_a_model_that_ignores_its_context(tmp_path):
    run = made_up_run(tmp_path / "run", {"data.tasks": ["en-en", "en-de"]})
    use = {
        "subset": "novel",
        "n": 40,
        "dialogues": 12,
        "perplexity": 9,
        "shuffled_perplexity": 10,
        "ratio": 1.1,
    }
    context = {"en-en": use | {"ratio_interval": [1.05, 1.2]}, "en-de": use | {"ratio_interval": [0.9, 1.3]}}
    write_json(run.metrics, read_json(run.metrics) | {"context": context})
    assert [(warning.kind, warning.task) for warning in records(run)["knn"].warnings] == [
        ("context", "en-de")
    ]


def test_warnings_name_a_poor_index(small_run, tmp_path):
    run = eval_here(small_run.path, tmp_path / "run", "knn.index=IVF16,PQ1x4", "knn.probes=1", "knn.rerank=0")
    recall = read_json(run.datastore("en") / "manifest.json")["index"]["recall"]["value"]
    assert recall < 0.9 and f"finds {recall:.0%} of the nearest keys" in warnings(run, "knn")["index"].text
    assert "index" not in warnings(run) | warnings(small_run, "knn")


def test_several_runs_share_their_strictest_subsets_and_all_their_groups():
    one = TaskDialogues(
        [1] * 4, ["novel", "novel", "clean", "novel"], [0, 0, None, None], {"judge": {3: "clean"}}
    )
    other = TaskDialogues([1] * 4, ["novel", "novel", "leaked", "novel"], [None, 5, 5, None])
    shared = TaskDialogues.shared([one, other])
    assert shared == TaskDialogues.shared([other, one])
    assert (shared.units("all"), shared.units("leaked")) == ([[0, 1, 2], [3]], [[2]])
    assert (shared.units("novel"), shared.units("novel", "judge")) == ([[0, 1], [3]], [[0, 1]])
