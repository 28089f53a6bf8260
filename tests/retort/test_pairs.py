"""`retort pairs` and the stage that saves pairs, against candidates that were ranked one by one."""

import json
import logging
import sys
from dataclasses import replace

import numpy as np
import pytest

from retort.cli import app
from retort.commands.pairs import pairs
from retort.pipeline.stages.pairs import _best_and_worst
from retort.pipeline.systems.mbr import Mbr, MbrOptions
from retort.pipeline.systems.reranked import Reranked
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import ROOT, SMALL, copy_of, retort, run_here, train_here
from tests.retort.test_manual import commands, exit_code

pytestmark = pytest.mark.usefixtures("without_report")

MBR = ["rerank=mbr", "rerank.candidates=4"]


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def printed(run, *words):
    return parsed(command_output(pairs, run.path, *MBR, *words))


@pytest.fixture
def run(learned_run, tmp_path):
    return copy_of(learned_run, tmp_path / "run")


def test_a_pair_is_the_best_and_the_worst_sample_of_the_model_without_knn(run):
    lines = printed(run, "--count", 12)
    opened, model = open_run(run.path), TrainedRun(run.path, "decode.top_k=20", system="model").system
    queries = {query.id: query for query in opened.queries("train")}
    assert opened.config.knn.enabled and len(lines) > 8
    for line in lines:
        query = queries[line["id"]]
        (candidates,) = model.candidates([query], 4)
        scores = dict(
            zip((one.text for one in candidates), Mbr(MbrOptions()).scores([], candidates), strict=True)
        )
        ((chosen,), (rejected,)) = line["chosen"], line["rejected"]
        assert scores[chosen["content"]] == pytest.approx(max(scores.values()))
        assert scores[rejected["content"]] == pytest.approx(min(scores.values()))
        assert line["prompt"] == query.messages and chosen["role"] == rejected["role"] == "assistant"
        assert line["conversation_id"] == int(query.id.partition(":")[0])


def test_a_stopped_command_continues_with_another_batch_size_and_count(
    run, learned_run, tmp_path, monkeypatch
):
    unbroken = printed(copy_of(learned_run, tmp_path / "unbroken"), "--count", 12)
    ranked, score = [], Reranked.scored_candidates

    def score_or_stop(system, batch):
        if len(ranked) == stop_at:
            raise UserError("stopped")
        ranked.extend(query.id for query in batch)
        return score(system, batch)

    monkeypatch.setattr(Reranked, "scored_candidates", score_or_stop)
    stop_at = 4
    with pytest.raises(UserError, match="stopped"):
        printed(run, "--count", 6, "decode.batch_size=4")
    (cache,) = run.pair_cache.iterdir()
    cache.write_bytes(cache.read_bytes()[:-9])  # a kill during the fourth context's write
    stop_at = None
    assert printed(run, "--count", 12, "decode.batch_size=12") == unbroken
    assert len(ranked) == 13 and len(set(ranked)) == 12
    assert printed(run, "--count", 12) == unbroken and len(ranked) == 13
    assert printed(run, "--count", 12, "decode.seed=5") != unbroken and len(ranked) == 25


def test_editing_a_custom_generator_outdates_the_cached_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = tmp_path / "hooked_method.py"
    code.write_text("from tests.retort.ideas import Hooked\nclass Idea(Hooked): ...\n")
    settings = ["model._target_=hooked_method.Idea", "data.limit=3", "knn=none", "decode.max_tokens=3"]
    run = train_here(tmp_path / "run", *settings, config_dir=tmp_path)
    for edit, caches in (("", 1), ("", 1), ("EDITED = True\n", 2)):
        code.write_text(code.read_text() + edit)
        printed(run, "--count", 4, "--config-dir", tmp_path)
        assert len(list(run.pair_cache.iterdir())) == caches


@pytest.mark.parametrize(
    ("texts", "scores", "expected"),
    [
        (["b", "a", "c", "d"], [2, 3, 3, 1], ("a", "d")),
        (["Yes, sir.", "no", "yes , sir ."], [3, 2, 1], ("Yes, sir.", "no")),
        ([" ", "a", "b", ""], [4, 3, 2, 1], ("a", "b")),
        (["a", "a"], [2, 1], None),
        (["a", "b"], [1, 1], None),
        (["", ""], [2, 1], None),
    ],
)
def test_a_rejected_reply_has_other_words_and_a_lower_score(texts, scores, expected):
    assert _best_and_worst(texts, np.array(scores, float)) == expected


def test_contexts_without_a_preference_are_counted(run, monkeypatch, caplog):
    candidates = Reranked.candidates

    def equal_for_odd_rows(system, queries, n):
        found = candidates(system, queries, n)
        return [
            [
                replace(one, text="same" if query.number % 2 else f"a {'b ' * at}")
                for at, one in enumerate(some)
            ]
            for query, some in zip(queries, found, strict=True)
        ]

    monkeypatch.setattr(Reranked, "candidates", equal_for_odd_rows)
    with caplog.at_level(logging.INFO):
        made = len(printed(run, "--count", 10))
    assert (
        0 < made < 10
        and f"Made {made} pairs from 10 training contexts. Left out: {10 - made} " in caplog.text
    )
    with pytest.raises(UserError, match="None of 3 training contexts gave a pair"):
        monkeypatch.setattr(Mbr, "scores", lambda _, __, found: [0] * len(found))
        printed(run, "--count", 3, "rerank.candidates=3")


def test_no_prompt_is_held_out_and_each_keeps_its_grounding(tmp_path):
    def chat(*turns):
        roles = ["system"] if turns[0].startswith("You") else []
        roles += ["user", "assistant"] * 3
        return json.dumps(
            {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}
        )

    copied = ("the red kite flew over seven hills at dawn", "it landed softly beside an old stone mill")
    splits = {
        "train": [
            chat("Hello!", "good morning", "lovely weather today", "indeed"),
            chat(f"Well, {copied[0]}", copied[1]),
            chat("You are a pirate.", "where is my parrot", "on the mast"),
            chat("any plans tonight", "cinema"),
            chat("Any plans tonight", "sleeping"),
            chat("how much is it", "ten pounds"),
        ],
        "valid": [chat("hello !", "who are you")],
        "test": [chat(*copied), chat("how much is it", "free")],
    }
    (tmp_path / "corpus").mkdir()
    for split, lines in splits.items():
        (tmp_path / "corpus" / f"{split}.jsonl").write_text("\n".join(lines))
    corpus = ["data=custom", f"data.root={tmp_path / 'corpus'}", "data.evaluate_on=valid", "knn=none"]
    run = train_here(tmp_path / "run", *corpus, *MBR, "pairs.count=99", "trainer.max_steps=1")
    saved = parsed(run.pairs("en-en").read_text())
    assert [[message["content"].lower() for message in line["prompt"]] for line in saved] == [
        ["hello!", "good morning", "lovely weather today"],
        ["you are a pirate.", "where is my parrot"],
        ["any plans tonight"],
    ]
    assert [message["role"] for message in saved[1]["prompt"]] == ["system", "user"]
    assert parsed(command_output(pairs, run.path)) == saved


def test_a_run_without_a_reranker_gets_the_command_that_adds_one(small_run):
    with pytest.raises(UserError, match=f"Add one: retort pairs {small_run.path} rerank=mbr$"):
        command_output(pairs, small_run.path)
    with pytest.raises(UserError, match="--task must be one of en-en, not de-de"):
        printed(small_run, "--task", "de-de")


@pytest.mark.release
def test_the_manuals_commands_train_on_a_runs_pairs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("retort.launch.queue.run_jobs", lambda jobs, _=1: run_here(*jobs) and 0)
    listed = [
        words[1:] for words in commands(ROOT / "docs/preferences.md") if "runs/first" in " ".join(words)
    ]
    first, (*make_pairs, _, file), second, compare = listed
    assert exit_code([*first, *SMALL]) == 0
    (tmp_path / file).write_text(command_output(app, *make_pairs))
    assert exit_code([*second, *SMALL]) == 0
    capsys.readouterr()
    assert exit_code(compare) == 0 and "dpo" in capsys.readouterr().out


@pytest.mark.release
def test_two_ranks_save_the_pairs_of_each_task_that_one_process_prints(tmp_path):
    settings = [*SMALL, *MBR, "data.tasks=en-en,zh-en", "knn=none", "pairs.count=9", "decode.batch_size=8"]
    ended = retort("train", *settings, "trainer=ddp_cpu", "trainer.devices=2", f"run_dir={tmp_path}")
    assert ended.returncode == 0, ended
    run = RunFolder(tmp_path)
    caches = list(run.pair_cache.iterdir())
    assert len(caches) == 2
    for cache in caches:
        cache.unlink()
    with pytest.raises(UserError, match="name one with --task: en-en, zh-en"):
        printed(run)
    lines = printed(run, "--task", "zh-en")
    assert lines == parsed(run.pairs("zh-en").read_text()) != parsed(run.pairs("en-en").read_text())
    assert all(not line["prompt"][-1]["content"].isascii() for line in lines)
    assert all(line["labels"].keys() == {"topic", "act", "emotion"} for line in lines)
