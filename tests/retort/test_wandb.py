import json
import os
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from evaluation.predictions import read_predictions
from lightning_modules.seq2seq import Seq2Seq
from retort.cli import main
from retort.config.composition import compose_config
from retort.config.typed import typed_config
from retort.launch.additions import addition_job
from retort.launch.locking import claimed
from retort.launch.planning import training_job
from retort.run.folder import RUN_FORMAT, RunFolder
from retort.run.opening import open_run
from retort.tracking.dashboard import workspace
from retort.tracking.wandb_run import wandb_logger
from retort.trained import TrainedRun
from retort_core.errors import UserError
from retort_core.files import read_json, write_json
from tests.retort.real_runs import (
    RELEASED,
    ROOT,
    SMALL,
    curves,
    eval_here,
    retort,
    run_here,
    small_job,
    train_here,
)

BLOCK, HEADER, FULL, LAST = 32_768, 7, 1, 4
QUICK = ["knn=none", "data.limit=3", "decode.max_tokens=2"]
PRESETS = {
    "usual": "seed: 3",
    "private": "logger: {log_text: false, log_model: true}",
    "broken": "data: {root: /absent}",
}


def logged(folder):
    """The records of a run's .wandb file, which is a LevelDB log of protobuf messages."""
    (path,) = folder.logs.glob("wandb/offline-run-*/*.wandb")
    data, at, pieces, records = path.read_bytes(), HEADER, b"", []
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (FULL, LAST):
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def of_kind(folder, kind):
    return [getattr(record, kind) for record in logged(folder) if record.HasField(kind)]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def write_presets(home):
    (home / "experiment").mkdir()
    for name, text in PRESETS.items():
        (home / "experiment" / f"{name}.yaml").write_text(f"# @package _global_\n{text}\n")


@contextmanager
def logged_out(home):
    """W&B reads its variables once in a process."""
    with pytest.MonkeyPatch.context() as patch:
        for key in [key for key in os.environ if key.startswith(("WANDB", "NETRC"))]:
            patch.delenv(key)
        patch.setenv("HOME", str(home))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        wandb.teardown()
        yield patch
        wandb.teardown()


@pytest.fixture
def own_environment(tmp_path):
    with logged_out(tmp_path) as patch:
        yield patch


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs with no login: one as usual, and one that keeps its text."""
    home = tmp_path_factory.mktemp("home")
    write_presets(home)
    settings = ["logger=wandb", "data.limit=4"]
    with logged_out(home) as patch:
        patch.setattr("retort.pipeline.stages.report.write_run_report", lambda *_: None)
        return {
            name: train_here(home / name, f"experiment={name}", *settings, config_dir=home)
            for name in ("usual", "private")
        }


@pytest.mark.release
def test_three_jobs_are_three_offline_runs_even_when_one_fails(tmp_path):
    write_presets(tmp_path)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("WANDB", "NETRC"))}
    environment |= {
        "HOME": str(tmp_path),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
    }
    words = ["-m", "--jobs=2", f"--config-dir={tmp_path}", "experiment=broken,usual,private", "logger=wandb"]
    done = retort("train", *words, *SMALL, "data.limit=4", f"run_dir={tmp_path / 'runs'}", env=environment)
    assert done.returncode == 2 and "2 of 3 jobs finished" in done.stderr and "data.root" in done.stderr
    sweep = {name: RunFolder(tmp_path / "runs" / f"experiment={name}") for name in PRESETS}
    assert len({of_kind(folder, "run")[0].run_id for folder in sweep.values()}) == 3
    assert [of_kind(folder, "exit")[0].exit_code for folder in sweep.values()] == [0, 0, 1]
    assert "W&B runs offline" in (sweep["usual"].logs / "console.log").read_text()


def test_config_group_tags_curves_and_scores_are_logged(runs):
    folder = runs["usual"]
    run = of_kind(folder, "run")[0]
    assert (run.run_group, list(run.tags)) == ("usual", ["en-en", "seed=3"])
    assert values(run.config.update)["model"]["width"] == 16
    history = [values(row.item) for row in of_kind(folder, "history")]
    for name in ("train/loss", "valid/perplexity"):
        sent = [(row["trainer/global_step"], row[name]) for row in history if name in row]
        assert sent == [(record["step"], record[name]) for record in curves(folder) if name in record] != []
    summary = values(item for record in of_kind(folder, "summary") for item in record.update)
    expected = read_json(folder.metrics)["systems"]["knn"]["en-en"]["clean"]
    assert {name: summary[f"test/knn/en-en/clean/{name}"] for name in expected} == expected


def test_replies_are_logged_as_a_table_unless_the_text_is_private(runs):
    predictions = read_predictions(runs["usual"].predictions("knn"))
    (table,) = map(read_json, runs["usual"].logs.glob("wandb/offline-run-*/files/media/table/**/*.json"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [(row["reference"], row["knn"]) for row in rows] == [
        (p.reference, p.prediction) for p in predictions
    ]

    def mentions(folder):
        files = [path for path in (folder.logs / "wandb").rglob("*") if path.is_file()]
        return any(p.reference.encode() in path.read_bytes() for path in files for p in predictions)

    assert mentions(runs["usual"]) and not mentions(runs["private"])


def test_the_logged_model_replies_and_holds_no_dialogues(runs, tmp_path):
    assert [artifact.type for artifact in of_kind(runs["usual"], "artifact")] == ["run_table"]
    (artifact,) = of_kind(runs["private"], "artifact")
    for entry in artifact.manifest.contents:
        (tmp_path / entry.path).parent.mkdir(exist_ok=True)
        shutil.copy(entry.local_path, tmp_path / entry.path)
    assert not RunFolder(tmp_path).corpus.exists()
    original, downloaded = (TrainedRun(path, "knn=none") for path in (runs["private"].path, tmp_path))
    assert downloaded.candidates([["Hi"]], 2) == original.candidates([["Hi"]], 2)


def test_a_run_of_the_sweep_file_logs_only_validation_scores(own_environment, tmp_path, without_report):
    spec = yaml.safe_load((ROOT / "conf" / "wandb_sweep.yaml").read_text())
    folder = train_here(tmp_path / "run", *QUICK, *(word for word in spec["command"] if word[0] != "$"))
    history = values(item for record in of_kind(folder, "history") for item in record.item)
    names = {*history, *values(item for record in of_kind(folder, "summary") for item in record.update)}
    assert "valid/model/en-en/all/bleu2" in names and any(name.startswith("valid/replies") for name in names)
    assert [name for name in names if name.startswith(("test/", "context/"))] == []


def test_a_sweep_agents_run_logs_the_sweeps_metric_and_all_that_the_dashboard_shows(
    own_environment, tmp_path, without_report
):
    spec = yaml.safe_load((ROOT / "conf" / "wandb_sweep.yaml").read_text())
    drawn = {key: {"value": own.get("min") or own["values"][-1]} for key, own in spec["parameters"].items()}
    words = [word for word in spec["command"] if not word.startswith("$")]
    words += create_sweep_command_args({"args": drawn})[spec["command"][-1].strip("${}")]
    for key, value in {"SWEEP_ID": "sweep1", "RUN_ID": "chosen", "PROJECT": "theirs"}.items():
        own_environment.setenv(f"WANDB_{key}", value)
    words += ["model=hdld", "knn=tuned", "trainer.val_replies=2", "data.evaluate_on=test"]
    folder = train_here(tmp_path / "run", *words)

    run = of_kind(folder, "run")[0]
    assert (run.run_id, run.sweep_id, run.project) == ("chosen", "sweep1", "theirs")
    assert values(run.config.update)["optim"]["lr"] == drawn["optim.lr"]["value"]
    history = values(item for record in of_kind(folder, "history") for item in record.item)
    assert spec["metric"]["name"] in history

    names = {*history, *values(item for record in of_kind(folder, "summary") for item in record.update)}
    panels = [panel for section in workspace("me", "retort", ["en-en"]).sections for panel in section.panels]
    shown = {name for panel in panels for name in getattr(panel, "y", getattr(panel, "metrics", []))}
    assert len(shown) > 30 and shown <= names
    (table,) = (panel.table_name for panel in panels if hasattr(panel, "table_name"))
    assert any(name.startswith(table) for name in names)


@pytest.mark.parametrize(("project", "message"), [("retort", "ENTITY/PROJECT"), ("me/retort", "wandb login")])
def test_a_dashboard_needs_a_project_and_a_login(own_environment, capsys, project, message):
    with pytest.raises(SystemExit, match="2"):
        main(["dashboard", project])
    assert message in capsys.readouterr().err


def test_a_resumed_offline_run_is_a_new_one_with_the_whole_curve(own_environment, tmp_path, without_report):
    settings = [*QUICK, "logger=wandb", "trainer.log_every_n_steps=1", "trainer.checkpoint_minutes=0"]
    with own_environment.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Seq2Seq, "on_train_batch_start", lambda self, *_: 1 / (self.global_step - 2) and None)
        train_here(tmp_path / "run", *settings)
    folder = RunFolder(tmp_path / "run")
    assert of_kind(folder, "exit")[0].exit_code == 1
    first_id = of_kind(folder, "run")[0].run_id
    shutil.rmtree(next(folder.logs.glob("wandb/offline-run-*")))
    train_here(tmp_path / "run", *settings, "resume=true")
    history = [values(row.item) for row in of_kind(folder, "history")]
    assert [row["trainer/global_step"] for row in history if "train/loss" in row] == [1, 2, 3, 4]
    assert of_kind(folder, "run")[0].run_id != first_id


@pytest.mark.parametrize("place", [".netrc", "elsewhere", "variable"])
def test_a_login_is_found_wherever_wandb_finds_it(own_environment, tmp_path, place):
    key = "0" * 40
    if place == "variable":
        own_environment.setenv("WANDB_API_KEY", key)
    else:
        (tmp_path / place).write_text(f"machine 127.0.0.1:9\n  login user\n  password {key}\n")
    if place == "elsewhere":
        own_environment.setenv("NETRC", str(tmp_path / place))

    def stop_before_the_network(mode, **_):
        raise wandb.Error(f"mode {mode}.")

    # After a login, W&B would wait five seconds for its server to describe the user.
    own_environment.setenv("WANDB_SILENT", "true")
    own_environment.setattr("wandb.sdk.wandb_setup._WandbSetup.update_user_settings", lambda _: None)
    own_environment.setattr(wandb, "init", stop_before_the_network)
    with pytest.raises(UserError, match="mode None"):
        train_here(tmp_path / "run", "logger=wandb")


@pytest.fixture
def chats(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"Ask {n} __eou__ Quince {n}\n" for n in range(20)))
    return ["data=custom", f"data.root={tmp_path / 'a.txt'}"]


def sends(folder, text):
    files = [path for path in (folder.logs / "wandb").rglob("*") if path.is_file()]
    return any(text.encode() in path.read_bytes() for path in files)


def tables(folder):
    return [own for own in of_kind(folder, "artifact") if own.type == "run_table"]


def test_a_users_own_text_is_sent_only_when_asked(own_environment, tmp_path, caplog, chats, without_report):
    caplog.set_level("INFO")
    folder = train_here(tmp_path / "run", *chats, "logger=wandb", "logger.log_model=true", "knn=none")
    assert "response: Quince" in caplog.text and not sends(folder, "Quince")
    assert "W&B runs offline" in caplog.text
    assert "To send them, set logger.log_text=true" in caplog.text
    (model,) = of_kind(folder, "artifact")
    (record,) = (own.local_path for own in model.manifest.contents if own.path == "run.json")
    assert read_json(Path(record))["data"]["notes"] == [] != folder.read_record()["data"]["notes"]
    assert sends(eval_here(folder.path, tmp_path / "asked", "logger.log_text=true"), "Quince")


def test_a_model_that_learnt_private_text_keeps_its_replies_on_a_public_corpus(
    own_environment, tmp_path, chats, without_report
):
    private = train_here(tmp_path / "private", *chats, *QUICK)
    further = train_here(tmp_path / "further", f"model.pretrained={private.path}", *QUICK, "logger=wandb")
    assert not tables(further)
    on_demo = eval_here(private.path, tmp_path / "demo", "data=demo", "data.tasks=en-en", "data.limit=2")
    shutil.rmtree(private.path)
    shutil.copytree(RELEASED / "tuned", private.path)
    assert not further.read_record()["public_text"] and not on_demo.read_record()["public_text"]
    assert not tables(eval_here(further.path, tmp_path / "again"))


@pytest.mark.release
def test_a_released_runs_default_is_no_leave_to_send_private_text(
    own_environment, tmp_path, chats, without_report
):
    run = shutil.copytree(RELEASED / "tuned", tmp_path / "run")
    assert not sends(eval_here(run, tmp_path / "other", *chats, "logger=wandb", "knn=none"), "Quince")
    words = {"logger": "wandb", "run_dir": str(tmp_path / "added"), "trainer.accelerator": "cpu"}
    assert not tables(run_here(addition_job(run, tmp_path / "a.txt", "en-en", None, words)))
    assert tables(eval_here(run, tmp_path / "public", "logger=wandb", "knn=none"))
    resumed = {"resume": "true", "run_dir": str(run)}
    for overrides, file, expected in (
        (resumed, None, True),
        (resumed | {"logger": "wandb"}, None, None),
        ({}, run / "config.yaml", None),
    ):
        assert training_job(overrides, "", None, file).values["logger"]["log_text"] is expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("data=dailydialog model.pretrained=facebook/bart-base", True),
        ("data=dailydialog data.root=mine", False),
        ("data=dailydialog data.references=more.txt", False),
        ("data.reader=tests.retort.test_wandb.sends", False),
        ("model.pretrained=.", False),  # such as the export of a private run
    ],
)
def test_only_what_retort_fetches_itself_counts_as_public(tmp_path, settings, expected):
    from retort.tracking.privacy import has_public_text

    with claimed(small_job(tmp_path, *settings.split())) as folder:
        assert has_public_text(open_run(folder.path)) is expected


def test_long_names_are_cut_to_wandbs_limits(own_environment, tmp_path):
    long = "对话" * 45
    values = compose_config(
        dict.fromkeys(("name", "logger.group", "logger.job_type"), long) | {"logger": "wandb"}
    )
    folder = RunFolder(tmp_path)
    write_json(folder.record, {"format": RUN_FORMAT, "stages": {}})
    folder.logs.mkdir()
    with wandb_logger(folder, typed_config(values), values):
        pass
    (run, *_) = of_kind(folder, "run")
    for name, limit in ((run.display_name, 128), (run.run_group, 128), (run.job_type, 64)):
        assert name.startswith("对话" * 8) and len(name.encode()) <= limit
