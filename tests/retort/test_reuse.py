"""Whatever the runner reuses equals what a fresh run makes, after a change to any setting or input file."""

import copy
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.schema import NO_EFFECT
from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import SPLITS, Dialogue
from lightning_modules.seq2seq import Seq2Seq
from retort.config.values import flatten, is_under, set_value
from retort.launch.planning import refuse_on_eval, training_job
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.origin import describe_data
from retort.trained import TrainedRun
from retort_core.errors import UserError
from tests.retort.real_runs import eval_here, manuals_ideas, resume_here, train_here

pytestmark = pytest.mark.usefixtures("without_report")

# Small, and yet each of these settings has something to change.
BASE = [
    *(
        "data.limit=null",
        "data.labels=true",
        "model.layers=1",
        "model.dropout=0",
        "trainer.max_steps=6",
        "optim.lr=0.03",
    ),
    *("decode.max_tokens=3", "decode.temperature=1", "knn.index=IVF2,Flat", "knn.probes=1", "knn.weight=0.7"),
    *("systems=hint", "metrics.listed._target_=listed.Listed"),
]
# Another value for each setting that a finished model may be tested under. Any other must be refused.
CHANGES = {
    **{
        "data.test_examples": "4 data.references=null",
        "data.test_labels": "false",
        "data.references": "null",
        "data.device_tokens": 30,
        "data.evaluate_on": "valid data.references=null",
    },
    **{"knn.k": 2, "knn.weight": 0.2, "knn.temperature": 500, "knn.tune_on": "all", "knn.tune_examples": 2},
    **{"knn.index": "exact", "knn.probes": 2, "knn.rerank": 0, "knn.key_layer": "final"},
    **{"knn.transform": "none", "knn.key_width": 4, "knn.dialogues": 5, "knn.tasks": "en-en", "knn.max_k": 1},
    "knn.by_distance": False,
    **{"exemplars._target_": "as_long.AsLong", "exemplars.name": "other", "exemplars.count": 1},
    **{"knn.key_dtype": "float32", "knn._target_": "gate.Gate knn.weight=null", "knn.name": "other"},
    **{"knn.enabled": "false knn.weight=null", "trainer.precision": "bf16", "systems.hint.letters": 9},
    **{"decode.beams": "2 decode.temperature=null", "decode.length_penalty": 2, "decode.seed": 5},
    **{"decode.top_k": 2, "decode.top_p": 0.1, "decode.temperature": 0.1, "decode.max_tokens": 2},
    **{
        "decode.min_tokens": 3,
        "decode.no_repeat_ngram": 1,
        "decode.repetition_penalty": 9,
        "decode.batch_size": 2,
    },
    **{"rerank._target_": "fresh.Fresh rerank.candidates=2", "rerank.name": "other", "rerank.candidates": 3},
    **{"conversations.name": "self", "conversations.count": "1 conversations=self"},
    "pairs.count": "4 rerank=mbr",
    **{"conversations.turns": "2 conversations=self", "conversations.tasks": "en-en conversations=self"},
}
LISTED = """
from dataclasses import dataclass
from pathlib import Path
from evaluation.metric import Metric

@dataclass
class Options:
    words: Path = Path(__file__).with_name("words.txt")

class Listed(Metric):
    def __init__(self, options: Options):
        self.words = options.words.read_text().split()

    def values(self, replies):
        return [sum(word in row.prediction for word in self.words) for row in replies]
"""
READER = """
from datamodules.dialogue import Corpus, Dialogue

def read(request):
    lines = {path.stem: path.read_text().splitlines() for path in request.root.iterdir()}
    return Corpus({
        split: [Dialogue({"en": tuple(line.split("|"))}, n % 2) for n, line in enumerate(found)]
        for split, found in lines.items()
    })
"""


@pytest.fixture(scope="module")
def ideas(tmp_path_factory):
    with manuals_ideas(tmp_path_factory.mktemp("inputs")) as folder:
        (folder / "corpus").mkdir()
        for split, count in (("train", 14), ("valid", 6), ("test", 3)):
            lines = [f"well {split[:2]}{n}a|{split[:2]}{n}b yes|so {split[:2]}{n}c" for n in range(count)]
            copy = "well tr0a|tr0b yes|so tr0c"
            (folder / "corpus" / f"{split}.txt").write_text("\n".join([*lines, copy]))
        files = {"listed.py": LISTED, "topical.py": READER, "words.txt": "yes", "more.txt": "tr1b yes\n" * 8}
        for name, text in files.items():
            (folder / name).write_text(text)
        yield folder


def settings_of(ideas):
    return [
        *BASE,
        "data.reader=topical.read",
        f"data.root={ideas / 'corpus'}",
        f"data.references={ideas / 'more.txt'}",
    ]


@pytest.fixture(scope="module")
def run(ideas, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("run"), *settings_of(ideas), config_dir=ideas)


def results(folder):
    """Every file that a stage writes, but for those with times or paths."""
    patterns = ("metrics.json", "predictions/**/*.json*", "datastore/*/*", "stages/*/*", "logs/evidence.json")
    patterns += ("conversations/*.jsonl",)
    files = [path for pattern in patterns for path in folder.path.glob(pattern)]
    # A checkpoint holds its settings for decoding, so equal weights may have another hash.
    found = {
        str(path.relative_to(folder.path)): path.read_bytes()
        for path in files
        if path.name != "manifest.json"
    }
    indexes = {
        path.parent.name: json.loads(path.read_text())["index"]
        for path in files
        if path.name == "manifest.json"
    }
    return found | indexes


def assert_as_fresh(run, ideas, tmp_path, *changes, named=()):
    reused = eval_here(run.path, tmp_path / "reused", *changes, *named, config_dir=ideas)
    if changes and changes[0].startswith("trainer.precision"):
        # A fresh run would train in it too, so this starts from the trained model alone.
        bare = RunFolder(shutil.copytree(run.path, tmp_path / "bare"))
        bare.update_record(stages={name: bare.read_record()["stages"][name] for name in ("prepare", "fit")})
        fresh = eval_here(bare.path, tmp_path / "fresh", *changes, config_dir=ideas)
    else:
        fresh = train_here(tmp_path / "fresh", *settings_of(ideas), *changes, config_dir=ideas)
    ours, theirs = results(reused), results(fresh)
    if changes and changes[0].startswith("data.device_tokens"):
        # Other passes round otherwise and store the keys in another order, so only the replies are equal.
        ours, theirs = (
            {name: found[name] for name in found if name.endswith(".jsonl")} for found in (ours, theirs)
        )
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    return reused


def test_every_other_setting_is_refused_by_eval_and_by_a_resume(run, ideas):
    parent = open_run(run.path)
    saved = parent.values
    tested_elsewhere = ("systems", "metrics", "conversations.partner", "conversations.openings")
    keys = [key for key in flatten(saved) if not is_under(key, (*tested_elsewhere, *NO_EFFECT, *CHANGES))]
    assert len(keys) > 50 and CHANGES.keys() < flatten(saved).keys()
    for key in keys:
        set_value(values := copy.deepcopy(saved), key, "another")
        with pytest.raises(UserError, match=f"{key} was"):
            refuse_on_eval(parent, values)
    changes = {
        "seed": "1",
        "data.labels": "false",
        "knn.probes": "2",
        "decode.seed": "1",
        "systems.hint.letters": "1",
    }
    with pytest.raises(UserError) as refusal:
        training_job(changes | {"resume": "true", "run_dir": str(run.path)}, "", None, None)
    assert all(f"{key} was" in str(refusal.value) for key in changes)


# `make test-release` tries every setting.
QUICK = ("knn.key_width",)


@pytest.mark.parametrize(
    "key", [key if key in QUICK else pytest.param(key, marks=pytest.mark.release) for key in CHANGES]
)
def test_an_eval_under_another_setting_gives_a_fresh_runs_results(run, ideas, tmp_path, key):
    reused = assert_as_fresh(run, ideas, tmp_path, *f"{key}={CHANGES[key]}".split())
    shared = [path for path in reused.path.rglob("*.json*") if path.stat().st_nlink > 1]
    assert any(path.name == "result.json" for path in shared) or key == "systems.hint.letters"


def test_the_settings_that_no_stage_reads_change_no_result(run, ideas, tmp_path):
    changes = [
        "name=other",
        "model.gradient_checkpointing=true",
        "logger.project=other",
        "trainer.profiler=simple",
    ]
    changes += [f"trainer.{key}=1" for key in ("log_every_n_steps", "checkpoint_minutes", "timeout_seconds")]
    fresh = train_here(
        tmp_path, *settings_of(ideas), *changes, "trainer.enable_progress_bar=false", config_dir=ideas
    )
    assert results(fresh) == results(run)


@pytest.fixture
def edit(ideas):
    """Replaces text in one of the input files, for one test."""
    originals = {}

    def replace(name, old, new):
        originals[name] = (ideas / name).read_text()
        assert old in originals[name]
        (ideas / name).write_text(originals[name].replace(old, new))
        forget()

    def forget():
        for name in originals:
            sys.modules.pop(name.removesuffix(".py"), None)
        shutil.rmtree(ideas / "__pycache__", ignore_errors=True)

    yield replace
    for name, text in originals.items():
        (ideas / name).write_text(text)
    forget()


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(("words.txt", "yes", "so"), marks=pytest.mark.release),
        ("listed.py", "return [sum", "return [2 * sum"),
        pytest.param(
            ("hint.py", "book.setdefault(word, train.response(row))", "book[word] = word"),
            marks=pytest.mark.release,
        ),
    ],
    ids=lambda change: change[0],
)
def test_an_edited_file_is_noticed_by_eval_and_by_a_resume(run, ideas, tmp_path, edit, change):
    edit(*change)
    reused = assert_as_fresh(run, ideas, tmp_path, "rerank.candidates=3", "knn.name=other")
    resumed = resume_here(RunFolder(shutil.copytree(run.path, tmp_path / "resumed")))
    assert results(resumed) == results(reused) != results(run)


@pytest.mark.release
def test_edited_references_are_refused_until_they_are_named(run, ideas, tmp_path, edit):
    edit("more.txt", "tr1b", "so")
    for attempt in (lambda: resume_here(run), lambda: eval_here(run.path, tmp_path, config_dir=ideas)):
        with pytest.raises(UserError, match=r"data\.references=.*more\.txt"):
            attempt()
    reused = assert_as_fresh(run, ideas, tmp_path, named=[f"data.references={ideas / 'more.txt'}"])
    assert results(reused) != results(run)


@pytest.mark.parametrize("split", ["train", "valid", "test"])
def test_a_resume_refuses_an_edited_corpus(run, edit, split):
    edit(f"corpus/{split}.txt", "1a", "1x")
    with pytest.raises(UserError, match=r"data\.root=.* has changed since"):
        resume_here(run)


def test_a_lora_run_resumes_only_on_the_base_weights_that_it_began_with(
    tmp_path, causal_folders, monkeypatch
):
    base = shutil.copytree(causal_folders["gpt2"], tmp_path / "base")
    settings = ["model=gpt", f"model.pretrained={base}", "lora=default", "knn=none", "data.limit=2"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Seq2Seq, "on_train_batch_start", lambda self, *_: 1 / (self.global_step - 2) and None)
        train_here(tmp_path / "run", *settings, "trainer.checkpoint_minutes=0")
    file, run = base / "model.safetensors", RunFolder(tmp_path / "run")
    original = file.read_bytes()
    save_file({name: torch.zeros_like(weight) for name, weight in load_file(file).items()}, file)
    with pytest.raises(UserError, match=r"model\.pretrained=.* has changed since"):
        resume_here(run)
    file.write_bytes(original)
    assert resume_here(run).metrics.exists()


def test_roles_count_among_what_a_stage_has_read():
    def contents(*roles):
        splits = {split: [Dialogue({"en": (split, "b", "c")}, roles=roles)] for split in SPLITS}
        return describe_data(AuditedCorpus(splits, {"valid": [], "test": []}, []), "all")["contents"]["test"]

    assert contents("user", "user", "assistant") != contents("system", "user", "assistant")


PHRASEBOOKS = ["systems.short._target_=hint.Hint", "systems.short.letters=2", "systems.hint.letters=4"]


def test_two_systems_whose_stages_have_one_name_each_get_their_own_result(run, ideas, tmp_path):
    settings = ["knn=none", "metrics=none"]
    both = eval_here(run.path, tmp_path / "both", *settings, *PHRASEBOOKS, config_dir=ideas)
    alone = eval_here(run.path, tmp_path / "alone", *settings, "systems.hint.letters=2", config_dir=ideas)

    def hints(folder, system):
        return [row.evidence["hint"] for row in open_run(folder.path).predictions(system)]

    assert hints(both, "model+short") == hints(alone, "model+hint") != hints(both, "model+hint")
    assert hints(both, "model+hint") == hints(run, "model+hint")
    # Each phrasebook is made once, although `short` is part of two systems.
    assert len(list(both.path.glob("stages/phrasebook*"))) == 2
    chat = TrainedRun(both.path, system="model+short", config_dir=ideas)
    assert chat.explain(["so"]).evidence == TrainedRun(alone.path, config_dir=ideas).explain(["so"]).evidence
