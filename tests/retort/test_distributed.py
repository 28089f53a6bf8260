import socket
from contextlib import ExitStack

import pytest
import torch

from evaluation.predictions import read_predictions
from retort.run.folder import RunFolder
from retort_core.files import read_json
from retrieval.datastore import Datastore
from tests.processes import Process
from tests.retort.on_ranks import COMPARABLE, FEW, METHODS, fit_and_index, methods
from tests.retort.real_runs import (
    ROOT,
    SMALL,
    assert_same_entries,
    assert_same_results,
    curves,
    eval_here,
    manuals_ideas,
    retort,
    train_here,
    weights,
)

pytestmark = pytest.mark.usefixtures("without_report")


def torchrun(nodes, processes, *program, fresh=False):
    """Start `nodes` launchers on loopback, and wait for them all to succeed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = ["torch.distributed.run", f"--nnodes={nodes}", f"--nproc-per-node={processes}"]
    start += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with ExitStack() as stack:
        launchers = [
            stack.enter_context(Process(*start, f"--node-rank={node}", "-m", *program, fresh=fresh))
            for node in range(nodes)
        ]
        for launcher in launchers:
            assert launcher.wait().returncode == 0, launcher.output


def assert_same_training(one, other):
    torch.testing.assert_close(
        weights(one.last_checkpoint), weights(other.last_checkpoint), atol=1e-5, rtol=1e-4
    )
    assert curves(one) == [pytest.approx(record, rel=1e-4, abs=1e-6) for record in curves(other)]


@pytest.mark.parametrize(
    ("names", "fresh"),
    [
        pytest.param(["hdld", "phased", "muon"], False, id="three methods"),
        pytest.param([*METHODS, "gpt", "lora"], True, id="every method", marks=pytest.mark.release),
    ],
)
def test_methods_take_the_same_steps_on_two_nodes_as_in_one_process(tmp_path, causal_folders, names, fresh):
    llama = causal_folders["llama"]
    torchrun(2, 1, "tests.retort.on_ranks", "methods", tmp_path / "two", llama, *names, fresh=fresh)
    for name in names:
        alone = train_here(
            tmp_path / name, *COMPARABLE, *FEW, *methods(llama)[name], "data.device_tokens=4096"
        )
        assert_same_training(alone, RunFolder(tmp_path / "two" / name))
    fit_and_index(tmp_path / "stock")
    alone, shared = (Datastore(folder / "stock" / "en") for folder in (tmp_path, tmp_path / "two"))
    assert (alone.origins == shared.origins).all() and (shared.folder / "index.faiss").exists()
    torch.testing.assert_close(alone.key_tensor, shared.key_tensor, atol=5e-3, rtol=0)


@pytest.mark.release
def test_a_sweep_on_two_ranks_gives_one_folder_per_job_and_one_process_results(tmp_path):
    # 49 examples: each epoch has a step of one example, which leaves the second rank without any.
    settings = [*COMPARABLE, "data.limit=9", "trainer.max_steps=10", "trainer.val_replies=5"]
    done = retort(
        "train", "-m", *SMALL, *settings, "trainer=ddp_cpu", "seed=1,2", f"run_dir={tmp_path / 'sweep'}"
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr and done.stdout.count("protocol:") == 2
    assert sorted(path.name for path in (tmp_path / "sweep").iterdir()) == ["seed=1", "seed=2"]
    first, second = (RunFolder(tmp_path / "sweep" / f"seed={seed}") for seed in (1, 2))
    assert first.metrics.read_text() != second.metrics.read_text()
    alone = train_here(tmp_path / "alone", *settings, "seed=2")
    assert_same_training(alone, second)
    ours, theirs = (read_json(run.metrics)["context"]["en-en"] for run in (alone, second))
    for name in ("n", "perplexity", "shuffled_perplexity"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.parametrize(("ranks", "limit"), [(2, 8), pytest.param(3, 30, marks=pytest.mark.release)])
def test_seven_examples_get_the_same_store_and_replies_on_several_ranks_as_on_one(tmp_path, ranks, limit):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    lines = (ROOT / "datamodules/corpora/demo_data/en_train_human.txt").read_text().splitlines()
    dialogues = [line.split("\t")[0] for line in lines]
    eight_turns = " __eou__ ".join(f"Turn {'la ' * number}" for number in range(8))
    for split, own in (("train", dialogues[:30]), ("valid", dialogues[30:34]), ("test", [eight_turns])):
        (corpus / f"{split}.txt").write_text("\n".join(own))
    run = train_here(
        tmp_path / "run", "data=custom", f"data.root={corpus}", f"data.limit={limit}", "knn=none"
    )
    settings = [
        "knn=gate",
        "exemplars=as_long",
        "decode=sample",
        "decode.batch_size=4",
        "data.device_tokens=400",
        "systems=hint",
    ]

    with manuals_ideas(tmp_path) as ideas:
        one = eval_here(run.path, tmp_path / "one", *settings, config_dir=ideas)
    other = RunFolder(tmp_path / "ranks")
    if ranks == 2:
        done = retort(
            "eval", run.path, f"--config-dir={ideas}", *settings, "trainer=ddp_cpu", f"run_dir={other.path}"
        )
        assert done.returncode == 0, done.stderr
    else:  # with an index build that outlasts the process group's timeout
        torchrun(1, 3, "tests.retort.on_ranks", "eval", tmp_path, *settings)

    assert len(read_predictions(one.predictions("knn"))) == 7
    assert_same_results(one, other)
    for system in ("knn+hint", "knn+exemplars+hint"):
        assert one.predictions(system).read_text() == other.predictions(system).read_text()
    assert_same_entries(Datastore(one.datastores / "en"), Datastore(other.datastores / "en"))
    assert one.tuning("en").read_text() == other.tuning("en").read_text()


def test_a_batch_too_small_to_share_out_is_refused_once_with_advice(tmp_path):
    done = retort("train", *SMALL, "trainer=ddp_cpu", "data.batch_size=1", f"run_dir={tmp_path / 'run'}")
    assert done.returncode == 2 and done.stderr.count("too few for 2 devices") == 1
    assert "--jobs" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()
