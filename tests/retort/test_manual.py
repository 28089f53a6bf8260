"""The commands, examples and links in the README and the docs, as they are written there."""

import io
import json
import re
import shlex
import subprocess

import pytest
from typer.main import get_command

from retort.cli import app, main
from retort_core.files import read_json
from tests.retort.real_runs import ROOT, SMALL, code_blocks, run_here
from tests.retort.servers import client_of, serving

DEMO = ROOT / "datamodules" / "corpora" / "demo_data"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", " "), re.DOTALL)
    lines = (shlex.split(line, comments=True) for block in blocks for line in block.splitlines())
    return [["retort", "train", *line[2:]] if line[1:2] == ["train.py"] else line for line in lines if line]


def exit_code(words):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    return stopped.value.code


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The files that the README's commands name, and a DailyDialog made of the demo's text."""
    for split, name in (("train", "train"), ("dev", "validation"), ("test", "test")):
        lines = [line.split("\t")[0] for line in (DEMO / f"en_{split}_human.txt").read_text().splitlines()]
        (tmp_path / f"dialogues_{name}.txt").write_text("\n".join(lines))
    chats = [json.dumps(line.split(" __eou__ ")) for line in lines]
    (tmp_path / "chats.jsonl").write_text("\n".join(chats[1:]))
    (tmp_path / "more-chats.jsonl").write_text(chats[0])
    (tmp_path / "contexts.txt").write_text("Bonjour\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readmes_commands_run(users_folder, monkeypatch, capsys, without_report):
    """Each gets a small model and a local corpus in place of the downloads, and runs in this process."""
    monkeypatch.setattr("retort.launch.queue.run_jobs", lambda jobs, _=1: run_here(*jobs) and 0)
    monkeypatch.setattr("sys.stdin", io.StringIO("Bonjour\n/why\n"))
    small = [word for word in SMALL if not word.startswith("data.tasks")]
    small += ["model.pretrained=null", "model.layers=1", "trainer=default", "logger=csv", "data.limit=4"]
    make_run, make_test, activate, *others = commands(ROOT / "README.md")
    for make, program in ((make_run, "python train.py"), (make_test, "pytest")):
        assert f".venv/bin/{program}" in subprocess.check_output([*make, "--dry-run"], cwd=ROOT, text=True)
    assert activate == ["source", ".venv/bin/activate"]
    for program, *words in others:
        if words[0] == "serve":  # it runs until it is stopped
            with serving(*words[1:], cwd=users_folder) as address, client_of(address) as client:
                assert [model.id for model in client.models.list()] == ["chats"]
            continue
        corpus = re.search(r"x?dailydialog", " ".join(words))
        root = [f"data.root={DEMO if corpus[0] == 'xdailydialog' else users_folder}"] if corpus else []
        assert program == "retort" and exit_code([*words, *root, *small * (words[0] == "train")]) == 0, words
    assert "Training dialogue" in capsys.readouterr().out
    assert len(list(users_folder.glob("runs/*/metrics.json"))) == 5
    assert (users_folder / "my-model" / "model.safetensors").is_file()


@pytest.fixture
def follow_tutorial(users_folder, monkeypatch, causal_folders, without_report):
    """Run the tutorial's commands in this process, with a small GPT-2 and the given training settings."""
    monkeypatch.setattr("retort.launch.queue.run_jobs", lambda jobs, _=1: run_here(*jobs) and 0)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n/why\n/quit\n"))
    (users_folder / "datamodules").symlink_to(ROOT / "datamodules")
    page = ROOT / "docs" / "tutorial.md"

    def follow(*settings):
        for script in re.findall(r"```bash\n(.*?)```", page.read_text(), re.DOTALL):
            subprocess.run(["bash", "-e", "-c", script], check=True)
        for _, *words in commands(page):
            local = [word.replace("distilbert/distilgpt2", str(causal_folders["gpt2"])) for word in words]
            if words[0] == "train":
                local += ["trainer.max_steps=2", "decode.max_tokens=4", *settings]
            assert exit_code(local) == 0, words
        assert (users_folder / "comparison.html").is_file()
        assert (users_folder / "my-model" / "README.md").is_file()

    return follow


def test_the_tutorials_commands_run_and_so_do_those_that_open_other_pages(follow_tutorial):
    follow_tutorial("data.limit=8")
    for name in ("runs", "knn-chat", "using-a-run", "overlap", "configuration", "devices", "causal-models"):
        opening = commands(ROOT / "docs" / f"{name}.md")[0]
        if opening not in commands(ROOT / "docs" / "tutorial.md"):
            words = [*opening[1:], "--show-config"] if opening[1] == "train" else opening[1:]
            assert exit_code(words) == 0, words


@pytest.mark.release
def test_the_tutorials_whole_corpus_has_novel_examples_to_tune_and_test_on(follow_tutorial, users_folder):
    follow_tutorial()
    run = users_folder / "runs" / "gpt"
    assert read_json(run / "metrics.json")["systems"]["knn"]["en-en"]["novel"]["n"] > 100
    assert read_json(run / "datastore" / "en" / "tuning.json")["subset"] == "novel"


def test_every_training_command_of_the_readme_and_the_results_composes(capsys):
    pages = ["README.md", "docs/results.md", "docs/hdld.md"]
    training = [words[1:] for page in pages for words in commands(ROOT / page) if words[1:2] == ["train"]]
    assert len(training) > 10
    for words in training:
        assert exit_code([*words, "--show-config"]) == 0, capsys.readouterr().err


def pasted(block):
    """Runs an example in a namespace of its own, and gives the names that it made."""
    names = {"__name__": "__main__"}
    exec(block, names)
    return names


def test_the_examples_for_a_stock_trainer_run_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted, *_ = list(map(pasted, code_blocks(ROOT / "docs" / "python.md")))
    assert {f"test/model/en-en/clean/{name}" for name in ("bleu4", "dist2", "f1_char")} < set(
        fitted["scores"]
    )
    assert (tmp_path / "runs" / "index" / "en" / "index.faiss").is_file()
    assert not list(tmp_path.rglob("run.json"))


def test_the_example_of_a_trained_run_follows_its_command(tmp_path, monkeypatch, capsys, without_report):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("retort.launch.queue.run_jobs", lambda jobs, _=1: run_here(*jobs) and 0)
    page = ROOT / "docs" / "using-a-run.md"
    (training,) = (words for _, *words in commands(page) if words[0] == "train")
    assert exit_code(training) == 0
    capsys.readouterr()
    (names,) = map(pasted, code_blocks(page))
    assert len(names["replies"]) == 1
    assert len(capsys.readouterr().out.splitlines()) == len(names["explanation"].tokens) > 0


def test_every_other_python_example_runs_alone():
    for page in PAGES:
        if page.name not in ("python.md", "using-a-run.md", "serving.md"):
            assert all(len(pasted(block)) > 2 for block in code_blocks(page))


def test_the_manual_names_every_command_and_option():
    def names(words, command):
        yield words
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        yield from (name for option in options for name in option.opts)
        for name, inner in getattr(command, "commands", {}).items():
            yield from names(f"{words} {name}", inner)

    manual, wanted = "".join(page.read_text() for page in DOCS), set(names("retort", get_command(app)))
    assert {"retort ratings export", "--jobs"} < wanted
    assert [name for name in sorted(wanted) if not re.search(rf"{name}(?![\w-])", manual)] == []


def test_the_guide_to_the_code_names_files_that_exist():
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]+)`", guide)
    assert len(paths) > 30 and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
