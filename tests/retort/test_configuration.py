import json
import os
import re
import subprocess
from dataclasses import asdict
from itertools import zip_longest

import pytest

from retort.cli import main
from retort.config.composition import GROUPS, compose_config
from retort.config.overrides import expand_sweep, parse_overrides
from retort.config.targets import Target, option_values
from retort.config.values import flatten
from retort.launch.planning import training_job
from retort.launch.queue import slot_environments
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.real_runs import ROOT, command

DEMO = ROOT / "datamodules" / "corpora" / "demo_data"


CHOICES = {
    group: [f"{group}={path.stem}" for path in sorted((ROOT / "conf" / group).glob("*.yaml"))]
    for group in GROUPS
}
CHOICES["conversations"] = [
    choice.replace("=partner", "=partner conversations.partner=runs/partner")
    for choice in CHOICES["conversations"]
]
# Hydra is slow, so a choice from each of the groups that should not set devices goes into one config.
TOGETHER = zip_longest(*(CHOICES[group] for group in GROUPS if group not in ("experiment", "trainer")))
# These differ from the presets for en-en in their tasks, and the test of the nine settings composes them too.
OTHER_TASKS = [one for one in CHOICES["experiment"] if re.match(r"experiment=(mbart|mt5)_(?!en-en)", one)]
COMMANDS = [
    *(choice for choice in CHOICES["experiment"] if choice not in OTHER_TASKS),
    *for_release(*OTHER_TASKS),
    *CHOICES["trainer"],
    *(" ".join(filter(None, row)) for row in TOGETHER),
]


def composed(*words):
    return flatten(compose_config(parse_overrides(list(words))))


@pytest.fixture
def failure(capsys, tmp_path, monkeypatch):
    """The message of a command that must end with code 2 and leave nothing behind."""
    monkeypatch.chdir(tmp_path)

    def fail(*words):
        with pytest.raises(SystemExit) as stopped:
            main(list(words))
        assert stopped.value.code == 2 and not list(tmp_path.iterdir())
        return capsys.readouterr().err

    return fail


@pytest.mark.parametrize("words", COMMANDS)
def test_every_config_composes_and_only_the_trainer_group_sets_devices(words):
    values = compose_config(parse_overrides(words.split()))
    options = Target.named_in(values, "model").options
    assert option_values(values, "model") == (asdict(options) if options else {})
    assert (values["trainer"]["devices"] == "1") != words.startswith("trainer=ddp")


def test_the_presets_cover_the_papers_nine_settings_for_both_models():
    mono = [f"{language}-{language}" for language in ("de", "en", "it", "zh")]
    nine = [mono, *([task] for task in [*mono, "en-de", "de-en", "zh-en", "en-zh"])]
    for model, lr in (("mbart", 3e-5), ("mt5", 2e-5)):
        presets = [
            composed(choice) for choice in CHOICES["experiment"] if choice.startswith(f"experiment={model}_")
        ]
        assert sorted(preset["data.tasks"] for preset in presets) == sorted(nine)
        shared = {(p["model.name"], p["data.name"], p["optim.lr"], p["data.label_dropout"]) for p in presets}
        assert shared == {(model, "xdailydialog", lr, 0)}


def test_a_baseline_takes_hdlds_preset_and_a_pretrained_backbone_gets_a_lower_rate():
    values = composed("experiment=hdld_opensubtitles", "model=adalabel")
    keys = ("model.name", "model.width", "data.batch_size", "data.turns", "optim.lr", "optim.label_smoothing")
    assert [values[key] for key in keys] == ["adalabel", 512, 720, "hdld", 8e-5, 0]
    assert composed("model=hdld", "model.pretrained=facebook/bart-base")["optim.lr"] == 5e-5
    assert composed("model=bart")["optim.lr"] == 5e-5 < composed("model=hdld")["optim.lr"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("knn.index=IVF4096,PQ64", "IVF4096,PQ64"),
        ("data.root=~/chats (1).csv", "/home/someone/chats (1).csv"),
        ("data.root=/données/", "/données"),
        ("data.tasks=[de-de, ZH-en]", ["de-de", "zh-en"]),
        ("data.tasks=zh-en", ["zh-en"]),
        ("name=007", "007"),
        ("optim.lr=1e-4", 1e-4),
        ("trainer.max_steps=-1", None),
        ("trainer.devices=[0,2]", "[0,2]"),
        ("trainer.precision=bf16", "bf16-mixed"),
        ("model.length_ratio=0.5", 0.5),
        ("model.length_ratio=3:2", 1.5),
        ("model.cross=false", False),
    ],
)
def test_values_work_as_typed(monkeypatch, word, expected):
    monkeypatch.setenv("HOME", "/home/someone")
    assert composed("model=hdld", word)[word.partition("=")[0]] == expected


def test_a_custom_corpus_takes_its_task_from_its_language():
    values = composed("data=custom", "data.language=FR", "data.respond_as=007")
    assert (values["data.tasks"], values["data.respond_as"]) == (["fr-fr"], "007")


def test_the_measure_that_is_typed_replaces_the_other():
    assert composed("trainer.max_steps=9")["trainer.max_epochs"] is None
    assert composed("trainer.max_steps=9", "trainer.max_epochs=2")["trainer.max_epochs"] == 2
    assert composed("data.batch_size=8")["data.batch_tokens"] is None
    assert composed("experiment=hdld_dailydialog", "data.batch_tokens=800")["data.batch_size"] is None


def test_choosing_a_group_on_top_of_a_run_keeps_its_other_settings():
    words = ["experiment=mbart_en-en", "logger=wandb", "logger.log_text=false", "knn.key_layer=feed_forward"]
    words += ["knn.transform=standardise"]
    choices = {"logger": "wandb", "decode": "greedy", "knn": "tuned", "trainer": "ddp"}
    saved = compose_config(parse_overrides(words))
    assert compose_config(choices, saved=saved) == compose_config(parse_overrides(words) | choices)


def test_another_mixer_gets_none_of_the_earlier_ones_options_and_keeps_the_stores_settings():
    knn = compose_config({"knn": "paper", "knn._target_": "retrieval.meta_k.MetaK"})["knn"]
    assert not knn.keys() & {"max_k", "by_distance"}
    assert [knn[key] for key in ("k", "weight", "temperature", "transform")] == [64, None, None, "none"]


@pytest.mark.parametrize(
    "choice", ["model=transformer", "data=custom", "optim=finetune", "experiment=bart_small"]
)
def test_a_config_file_refuses_a_group_that_would_reset_its_other_settings(tmp_path, choice):
    path = tmp_path / "config.yaml"
    path.write_text(json.dumps(compose_config({"experiment": "hdld_dailydialog"})))
    assert training_job({"knn": "paper", "seed": "1"}, "", None, path).values["model"]["width"] == 512
    with pytest.raises(UserError, match=f"{choice} would silently replace"):
        training_job(parse_overrides([choice]), "", None, path)


def test_each_job_of_a_sweep_gets_its_own_folder(tmp_path):
    sweep = expand_sweep({"run_dir": str(tmp_path), "name": f"{'long' * 40},a/b,a:b", "seed": "1,2"})
    assert len({training_job(own, label, None, None).values["run_dir"] for own, label in sweep}) == 6


def test_jobs_side_by_side_get_a_gpu_each(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    jobs = [compose_config({})] * 3
    assert [own["CUDA_VISIBLE_DEVICES"] for own in slot_environments(jobs, 2)] == ["3", "5"]
    with pytest.raises(UserError, match="one device"):
        slot_environments([compose_config({"trainer": "ddp"})] * 2, 2)


def test_a_sweep_splits_at_commas_but_not_in_a_list_or_a_faiss_string():
    words = ["seed=range(2)", "data.tasks=[en-en,de-de],[zh-en]", "knn.index=IVF64,PQ8", "name=été"]
    jobs = [compose_config(own) for own, _ in expand_sweep(parse_overrides(words))]
    assert [(job["seed"], job["data"]["tasks"], job["knn"]["index"]) for job in jobs] == [
        (seed, tasks, "IVF64,PQ8") for seed in (0, 1) for tasks in (["en-en", "de-de"], ["zh-en"])
    ]
    ratios = expand_sweep(parse_overrides(["model=hdld", "model.length_ratio=1:2,3:1", "name=a b"]))
    assert [compose_config(own)["model"]["length_ratio"] for own, _ in ratios] == [0.5, 3]
    quoted = expand_sweep(parse_overrides(["knn.index='IVF64,PQ8','exact'"]))
    assert [compose_config(own)["knn"]["index"] for own, _ in quoted] == ["IVF64,PQ8", "exact"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optim.rl=1", "Did you mean optim.lr?"),
        ("lr=1", "Did you mean optim.lr?"),
        ("model=mbrat", "Did you mean mbart?"),
        ("modle=mbart", "Did you mean model?"),
        ("model.inter=false", "no setting model.inter"),
        ("data.turns=relased", "Did you mean released?"),
        ("knn.weight=2", "knn.weight must be from 0 to 1"),
        ("knn.k=many", "knn.k has a bad value"),
        ("optim.lr=nan", "optim.lr must be above 0"),
        ("optim.betas=0.9,x", "optim.betas"),
        ("seed=null", "seed has a bad value"),
        ("seed=1,2", "add -m"),
        ("data.tasks=english", "data.tasks has the invalid task english"),
        ("data.source_tokens=20", "data.utterance_tokens"),
        ("decode.beams=4 decode.top_p=0.9", "decode.beams=1"),
        ("trainer.accumulate_grad_batches=2", "data.device_tokens"),
        ("data=opensubtitles data.window=1", "data.window"),
        ("name=${nothing}", "name cannot be resolved"),
        ("data.reader=null", "data.reader"),
        ("resume=true", "run_dir"),
        ("mbart", "KEY=VALUE"),
        ("-m knn.weight=0.5,7", "knn.weight"),
        ("--config-dir absent", "--config-dir absent"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(failure, words, message):
    assert message in failure("train", *words.split())


def audit(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main(["audit", *words])
    assert stopped.value.code == 0
    return capsys.readouterr().out


def test_audit_counts_a_parallel_dialogue_once_and_its_examples_per_task(capsys):
    lines = (DEMO / "en_test_human.txt").read_text().splitlines()
    responses = sum(line.split("\t")[2].count(" ") for line in lines)
    found = json.loads(audit(capsys, "--json"))
    texts = [line.split("\t")[0] for path in DEMO.glob("en_*") for line in path.read_text().splitlines()]
    turns = [turn for text in texts for turn in text.split("__eou__") if turn.strip()]
    assert found["languages"]["en"] == {
        "dialogues": len(texts),
        "utterances": len(turns),
        "utterances_per_dialogue": len(turns) / len(texts),
        "tokens_per_utterance": len(re.findall(r"\w+|\S", " ".join(turns))) / len(turns),
    }
    assert found["splits"]["test"] == {
        "dialogues": 48,
        "examples": 4 * responses,
        "bad_labels": 0,
        "leaked_dialogues": 12,
        "paraphrased_dialogues": 4,
        "novel_dialogues": 32,
    }


def test_audit_shows_the_closest_pair_side_by_side(capsys, tmp_path):
    shared = "we take the [red] train to the coast"
    for split, answer in (("train", "fine by me"), ("valid", None), ("test", "fine by us")):
        (tmp_path / f"{split}.txt").write_text(f"{shared} __eou__ {answer}" if answer else "hi __eou__ bye")
    shown = audit(capsys, "data=custom", f"data.root={tmp_path}")
    assert re.search(r"test dialogue 1: 88% shared +train dialogue 1", shown)
    assert re.search(r"fine by us +fine by me", shown) and shown.count("[red]") == 3


def test_text_survives_a_pipe_whose_default_encoding_cannot_hold_it(tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text("你好世界 __eou__ 再见", "utf-8")
    words = command("audit", "data=custom", f"data.root={tmp_path}")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "你好世界" in done.stdout


@pytest.mark.release
def test_audit_of_dailydialog(capsys, corpora):
    splits = json.loads(audit(capsys, "data=dailydialog", f"data.root={corpora / 'dailydialog'}", "--json"))
    assert [list(counts.values()) for counts in splits["splits"].values()] == [
        [11_118, 41_434, 1, 0, 0, 0],
        [1000, 3978, 0, 266, 107, 627],
        [1000, 3659, 0, 323, 79, 598],
    ]


def test_the_manual_names_every_setting():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    keys = composed("model=hdld", "data=custom") | composed("data=opensubtitles")
    assert [key for key in keys if not re.search(rf"`{re.escape(key)}[`=]", manual)] == []


def test_audit_shows_a_paraphrase_beside_its_source(capsys, tmp_path):
    texts = {
        "train": "my kettle leaks badly __eou__ return it",
        "valid": "hi __eou__ bye",
        "test": "it leaks, my kettle __eou__ badly?",
    }
    for split, text in texts.items():
        (tmp_path / f"{split}.txt").write_text(text)
    shown = audit(capsys, "data=custom", f"data.root={tmp_path}")
    assert "paraphrase, cosine" in shown and re.search(r"it leaks, my kettle +my kettle leaks badly", shown)


def test_audit_shows_examples_and_names_unread_fields_with_settings_as_typed(capsys, tmp_path):
    rows = [f"{n},1,[b]Turn\x1b {turn} of {n},calm" for n in range(12) for turn in range(3)]
    (tmp_path / "a.csv").write_text("\n".join(["Episode,Scene,Line,Mood", *rows]))
    settings = ["data.dialogue_column=Episode,Scene", "data.text_column=Line", "data.select=Mood!='x' && @"]
    with pytest.raises(SystemExit, match="0"):
        main(["audit", "data=custom", f"data.root={tmp_path}", *settings])
    shown = capsys.readouterr()
    assert re.search(r"context: +\[b]Turn\\x1b 1 of (\d+)\n +response: \[b]Turn\\x1b 2 of \1\n", shown.out)
    assert "were not read: Mood" in shown.err
