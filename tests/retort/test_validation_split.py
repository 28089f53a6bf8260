"""`data.evaluate_on=valid`, the validation scores in metrics.json, and the ranking that ends a sweep."""

import io
import json
import re
from dataclasses import replace

import pytest
from rich.console import Console

from evaluation.predictions import read_predictions
from retort.commands.compare import compare
from retort.config.overrides import parse_overrides
from retort.launch.importing import import_replies
from retort.launch.planning import evaluation_job, training_job
from retort.reports.comparison_builder import compare_entries
from retort.reports.ranking import Ranking, print_ranking
from retort.reports.runs import find_entries, open_results
from retort.reports.summary import print_summary
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort_core.errors import UserError
from retort_core.files import read_json
from tests.retort.made_up_runs import command_output, compared
from tests.retort.real_runs import (
    ROOT,
    SMALL,
    assert_same_results,
    copy_of,
    curves,
    eval_here,
    retort,
    train_here,
)

DEMO = ROOT / "datamodules" / "corpora" / "demo_data"
# The rate is so high that the last checkpoint is not the best.
SETTINGS = ["optim.lr=0.3", "trainer.val_check_interval=1", "trainer.val_replies=4", "decode.max_tokens=4"]
SECRET = "zebrafish"  # a word that only the test split has


def demo_dialogues(split):
    lines = (DEMO / f"en_{split}_human.txt").read_text().splitlines()[:12]
    return [line.split("\t")[0].removesuffix(" __eou__").split(" __eou__ ") for line in lines]


def write_corpus(folder, test):
    folder.mkdir()
    splits = {"train": demo_dialogues("train"), "valid": demo_dialogues("dev"), "test": test}
    for split, dialogues in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(turns) + "\n" for turns in dialogues))
    return ["data=custom", f"data.root={folder}"]


@pytest.fixture(scope="module")
def runs(shared_folder):
    """Two validation runs whose corpora differ only in the test split, and the test of the second.

    The second corpus's test split is a copy of its validation split.
    """

    def fill(home):
        # These dialogues copy training and validation text, so they would affect any statistic that saw them.
        seen = [*demo_dialogues("train")[:4], *demo_dialogues("dev")[:3]]
        secret = [[f"{turn} {SECRET * 20}" for turn in turns] for turns in seen]
        for name, test in (("secret", secret), ("twin", demo_dialogues("dev"))):
            corpus = write_corpus(home / f"{name}-corpus", test)
            train_here(home / name, *corpus, *SETTINGS, "data.evaluate_on=valid")
        eval_here(home / "twin", home / "tested", "data.evaluate_on=test")

    home = shared_folder("validation-runs", fill)
    return {name: RunFolder(home / name) for name in ("secret", "twin", "tested")}


def printed(print_to):
    output = io.StringIO()
    print_to(Console(file=output, width=200))
    return output.getvalue()


def test_other_test_text_changes_no_validation_figure_and_is_written_only_to_the_stored_corpus(runs):
    assert_same_results(runs["secret"], runs["twin"])
    assert curves(runs["secret"]) == curves(runs["twin"])
    assert SECRET in open_run(runs["secret"].path).corpus.splits["test"][0].utterances["en"][0]
    files = [path for path in runs["secret"].path.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_the_scores_are_those_of_a_test_on_the_same_dialogues(runs):
    validated, tested = (read_json(runs[name].metrics) for name in ("twin", "tested"))
    assert validated["split"] == "valid" and "split" not in tested
    for key in ("systems", "references", "context", "validation"):
        assert validated[key] == tested[key]


def test_switching_the_split_reuses_the_model_and_knn_and_no_reply(runs):
    def is_reused(path_in):
        return path_in(runs["twin"]).samefile(path_in(runs["tested"]))

    assert is_reused(lambda run: run.best_checkpoint) and is_reused(lambda run: run.tuning("en"))
    assert is_reused(lambda run: run.datastore("en") / "manifest.json")
    assert not any(is_reused(lambda run, name=name: run.predictions(name)) for name in ("model", "copy"))


def test_metrics_hold_the_validation_scores_of_the_best_checkpoint(runs):
    metrics = read_json(runs["secret"].metrics)
    points = [point for point in curves(runs["secret"]) if "valid/novel_perplexity" in point]
    best = min(points, key=lambda point: point["valid/novel_perplexity"])
    assert best is not points[-1]
    expected = {name.removeprefix("valid/"): score for name, score in best.items() if "valid/" in name}
    assert metrics["validation"] == pytest.approx(expected | {"step": best["step"]}, abs=1e-4, rel=1e-5)
    measured_again = metrics["systems"]["model"]["en-en"]["novel"]["perplexity"]
    assert metrics["validation"]["novel_perplexity"] == pytest.approx(measured_again, rel=1e-4)


def test_validation_scores_never_share_a_table_with_test_scores(runs):
    """The examples and the scores are equal here, so only the split can tell the runs apart."""
    paths = [runs["twin"].path, runs["tested"].path]
    with pytest.raises(UserError, match=r"twin has validation scores and \S+tested has test scores"):
        command_output(compare, *paths)
    entries = [find_entries([run], "en-en")[0] for run in open_results(paths)]
    with pytest.raises(UserError, match="has validation scores"):  # as a study compares its rows
        compare_entries(entries, entries[0], {})


def test_every_output_names_the_split(runs):
    run = runs["twin"]
    outputs = [printed(lambda console: print_summary(run, console)), run.report.read_text()]
    for options in ([], ["--compact", "--format", "latex"], ["--format", "markdown"]):
        outputs.append(" ".join(command_output(compare, run.path, *options).split()))
    for output in outputs:
        assert "custom en-en (validation split)" in output and "These are validation scores" in output
        assert "knn: Hyperparameters were tuned on these same validation examples" in output
        assert not re.search("(?i)(?<!between )test (dialogues|examples|contexts)", output)
    assert {line["split"] for line in compared(run.path).values()} == {"valid"}
    assert "alidation" not in command_output(compare, runs["tested"].path)


def test_a_study_is_warned_of_validation_scores_and_of_tuning_on_them(runs):
    def warnings(name, system):
        (results,) = open_results([runs[name].path])
        return {warning.kind for warning in results.records[system].warnings} & {"validation", "tuning"}

    assert warnings("twin", "model") == {"validation"} and warnings("twin", "knn") == {"validation", "tuning"}
    assert warnings("tested", "knn") == set()


def test_a_resume_cannot_replace_one_splits_scores_with_the_others(runs):
    released = ROOT / "tests" / "retort" / "format_6" / "finished"
    for path, split in ((runs["twin"].path, "test"), (released, "valid")):
        overrides = {"resume": "true", "run_dir": str(path), "data.evaluate_on": split}
        with pytest.raises(UserError, match=r"use `retort eval`\): data.evaluate_on was"):
            training_job(overrides, "", None, None)


def test_an_unknown_split_is_refused_and_so_is_the_validation_split_of_another_corpus(runs):
    with pytest.raises(UserError, match=r"data.evaluate_on.*valid.*test"):
        training_job({"data.evaluate_on": "train"}, "", None, None)
    with pytest.raises(UserError, match=r"needs data\.evaluate_on=test"):
        evaluation_job(runs["twin"].path, {"data": "demo"}, "")


@pytest.mark.release
def test_extra_references_wait_for_the_test_and_a_sample_applies_to_validation(tmp_path, without_report):
    corpus = write_corpus(tmp_path / "corpus", [["Hello", "Hi"], ["Goodbye", "Bye"]])
    (tmp_path / "references.txt").write_text("Hey\nSee you\n")
    settings = [*corpus, "knn=none", f"data.references={tmp_path / 'references.txt'}", "data.test_examples=5"]
    validated = train_here(tmp_path / "valid", *settings, "data.evaluate_on=valid")
    tested = eval_here(validated.path, tmp_path / "test", "data.evaluate_on=test")
    assert [len(row.references) for row in read_predictions(validated.predictions("model"))] == [1] * 5
    assert [len(row.references) for row in read_predictions(tested.predictions("model"))] == [2, 2]


def test_a_sweep_prints_no_test_score_and_ends_with_its_settings_ranked_on_validation_data(tmp_path):
    settings = [*SMALL, "knn=none", "data.limit=4", "optim.lr=1e-06,0.03", f"run_dir={tmp_path}"]
    done = retort("train", "-m", *settings)
    assert done.returncode == 0, done
    folders = [RunFolder(tmp_path / f"optim.lr={rate}") for rate in ("0.03", "1e-06")]
    best, worst = (read_json(folder.metrics)["validation"]["novel_perplexity"] for folder in folders)
    rows = [line.split() for line in done.stdout.splitlines() if line.startswith("optim.lr=")]
    assert [row[:3] for row in rows] == [["optim.lr=0.03", "1", "1"], ["optim.lr=1e-06", "2", "1"]]
    assert best < worst and [float(row[3]) for row in rows] == pytest.approx([best, worst], abs=0.05)
    assert done.stdout.endswith(f"retort compare {folders[0].path}\n")
    assert not re.search("Tested |Findings|BLEU|F1", done.stdout + done.stderr)
    plot = command_output(compare, *(folder.path for folder in folders), "--by", "optim.lr")
    assert "do not choose optim.lr by them" in " ".join(plot.split())


def rescored(run, folder, **scores):
    """Return the path of a copy of a validation run, whose kNN system has these scores on novel examples."""
    copy = copy_of(run, folder)
    record = open_results([copy.path])[0].records["knn"]
    task = record.tasks["en-en"]
    tokens = task.diagnostics["reference_tokens"] | {"pieces": scores.pop("tokenizer", "usual")}
    contexts = scores.pop("contexts", task.contexts)
    task = replace(
        task, contexts=contexts, scores={"novel": scores}, diagnostics={"reference_tokens": tokens}
    )
    replace(record, tasks={"en-en": task}).write(copy.score_record("knn"))
    return copy.path


def order(ranking):
    return [[(rank, settings.label) for rank, settings in group] for group in ranking.groups]


def test_a_validation_sweep_ranks_main_systems_by_their_mean_over_seeds(runs, tmp_path):
    scores = {"lucky": [(1, 9), (9, 9)], "steady": [(4, 1), (4, 1)], "relevant": [(4, 2), (4, 2)]}
    folders = {
        label: [
            rescored(runs["twin"], tmp_path / f"{label}{seed}", perplexity=perplexity, f1_gain=gain)
            for seed, (perplexity, gain) in enumerate(seeds)
        ]
        for label, seeds in scores.items()
    }
    assert order(Ranking(folders)) == [[(1, "relevant"), (2, "steady"), (3, "lucky")]]
    assert printed(lambda console: print_ranking(folders, console)).endswith(
        "".join(f"  retort eval {path} data.evaluate_on=test\n" for path in folders["relevant"])
    )


def test_a_ranking_compares_neither_other_tokens_nor_other_examples(runs, tmp_path):
    def one(name, **scores):
        return [rescored(runs["twin"], tmp_path / name, **scores)]

    folders = {
        "letters": one("letters", perplexity=3, bits_per_byte=2, f1_gain=5, tokenizer="letters"),
        "words": one("words", perplexity=50, bits_per_byte=1, f1_gain=1),
    }
    assert order(Ranking(folders)) == [[(1, "words"), (2, "letters")]]
    folders["easy"] = one("easy", perplexity=1, bits_per_byte=0.1, f1_gain=9, contexts="of another corpus")
    ranking = Ranking(folders)
    assert order(ranking) == [[(1, "words"), (2, "letters")], [(1, "easy")]] and ranking.winner is None


def test_runs_without_a_model_reply_to_validation_examples_and_are_ranked_by_relevance(
    tmp_path, without_report
):
    settings = [*write_corpus(tmp_path / "corpus", [["Hello", "Hi"]]), "data.evaluate_on=valid"]
    references = [turn for turns in demo_dialogues("dev") for turn in turns[1:]]
    folders = {}
    for name, replies in (("vague", ["I see"] * len(references)), ("exact", references)):
        (file := tmp_path / f"{name}.txt").write_text("\n".join(replies))
        overrides = parse_overrides([*settings, f"run_dir={tmp_path / name}"])
        folders[name] = [import_replies(file, overrides, None, keep_marks=False).path]
    assert order(Ranking(folders)) == [[(1, "exact"), (2, "vague")]]
    assert "run exact with data.evaluate_on=test" in printed(lambda console: print_ranking(folders, console))


def test_runs_that_were_tested_tie_if_they_share_a_checkpoint_and_need_equal_tokens(runs, tmp_path):
    copy = copy_of(runs["tested"], tmp_path / "copy")
    folders = {"a": [runs["tested"].path], "b": [copy.path]}
    ranking = Ranking(folders)
    assert order(ranking) == [[(1, "a"), (1, "b")]] and list(ranking.metrics) == ["perplexity", "f1_gain"]
    assert "sweep with data.evaluate_on=valid" in printed(lambda console: print_ranking(folders, console))
    copy.update_record(validation_tokens="of another tokenizer")
    assert list(Ranking(folders).metrics) == ["f1_gain"]
