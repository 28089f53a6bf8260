"""`retort judge` and `retort measure`, on a small random encoder."""

import os
import shutil
import signal
import stat
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import bert_score
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertModel, BertTokenizer, RobertaConfig, RobertaModel

from benchmarks.trivial_bots import PEOPLE, scores_by_bot
from evaluation.judge.judge import Judge
from evaluation.learned import bertscore
from evaluation.learned.bertscore import BertScore, BertScoreOptions
from evaluation.learned.coherence import Coherence, CoherenceOptions
from evaluation.metric import Metric, Replies
from evaluation.predictions import read_predictions
from lightning_modules.methods.judge import JudgeTraining
from retort.commands.judge import judge
from retort.commands.measure import measure
from retort.config.composition import compose_config
from retort.run.folder import RunFolder
from retort_core.errors import INTERRUPTED, UserError
from retort_core.files import content_hash, read_json
from retort_core.text import word_tokens
from tests.evaluation.made_up_replies import made_up_predictions
from tests.retort.made_up_metrics import report_text
from tests.retort.made_up_runs import command_output, compared, made_up_run
from tests.retort.real_runs import RELEASED, curves, eval_here, train_here
from tests.small_models import demo_corpus

pytestmark = pytest.mark.usefixtures("without_report")

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    lines = [line for own in demo_corpus(None).splits["train"] for line in own.utterances["en"]]
    words = sorted({*word_tokens(" ".join(lines)), *(f"w{rank}" for rank in range(40))})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokens), initializer_range=0.2, **SHAPE)).save_pretrained(folder)
    BertTokenizer({token: index for index, token in enumerate(tokens)}, model_max_length=512).save_pretrained(
        folder
    )
    return folder


def train_judge(encoder, folder, *settings, **outcome):
    quick = ["data.tasks=en-en", "trainer.accelerator=cpu", "optim.lr=2e-3", "optim.warmup_steps=5"]
    command_output(judge, *quick, f"model.pretrained={encoder}", f"run_dir={folder}", *settings, **outcome)
    return ["metrics=coherence", f"metrics.coherence.judge={folder}"]


@pytest.fixture(scope="module")
def coherence(encoder, tmp_path_factory):
    return train_judge(
        encoder, tmp_path_factory.mktemp("judge"), "trainer.max_steps=120", "data.batch_size=48"
    )


def test_a_trained_judge_prefers_the_references_and_scores_each_reply_by_itself(coherence, tmp_path):
    settings = ["trainer.monitor=coherence", "trainer.val_replies=5", "knn=none", "data.limit=24"]
    run = train_here(tmp_path / "run", *coherence, *settings, "data.labels=false")
    assert 0 < curves(run)[-1]["valid/coherence"] < 100
    metric = Coherence(CoherenceOptions(coherence[1].partition("=")[2]))
    rows = read_predictions(run.predictions("random"))
    references = fmean(metric.values(Replies(replace(row, prediction=row.reference) for row in rows)))
    scores = {
        name: own["en-en"]["all"]["coherence"] for name, own in read_json(run.metrics)["systems"].items()
    }
    assert references > 10 + max(scores[name] for name in ("parrot", "random", "constant")), (
        references,
        scores,
    )
    alone = [metric.values(Replies([row]))[0] for row in rows]
    assert fmean(alone) == pytest.approx(scores["random"], abs=1e-3)
    assert metric.values(Replies([replace(rows[0], prediction=" ")])) == [0]


def test_chat_quality_puts_trivial_bots_below_people(coherence):
    splits = demo_corpus(None).splits
    dialogues = [dialogue.utterances["en"] for dialogue in splits["valid"][:30]]
    responses = [text for dialogue in splits["train"] for text in dialogue.utterances["en"][1:]]
    chat_quality = Coherence(CoherenceOptions(coherence[1].partition("=")[2])).for_conversations()
    means = {
        name: scores.mean() for name, scores in scores_by_bot(chat_quality, dialogues, responses).items()
    }
    people = means.pop(PEOPLE)
    assert {"parrot", "constant", "stock questions"} <= means.keys()
    assert max(means.values()) < people, means


def test_a_judge_scores_the_same_replies_only_once(coherence, tmp_path, monkeypatch):
    folder, contexts = Path(coherence[1].partition("=")[2]), [["Is it raining?"], ["Hello."]]
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path))
    first, passes = Judge.open(folder)[0], []
    expected = first.cached_scores(contexts, ["Yes.", "Hello."])
    again = Judge.open(folder)[0]
    again.network.encoder.register_forward_hook(lambda *_: passes.append(1))
    assert again.cached_scores(contexts, ["Yes.", "Hello."]) == expected and not passes
    assert again.cached_scores(contexts, ["Hello.", "Yes."]) != expected and passes

    other = Judge.open(Path(__file__).parent / "format_4" / "judge")[0]
    assert other.cached_scores(contexts, ["Yes.", "Hello."]) != expected
    (tmp_path / "file").touch()
    monkeypatch.setenv("RETORT_CACHE", str(tmp_path / "file"))
    assert again.cached_scores(contexts, ["Yes.", "Hello."]) == pytest.approx(expected, abs=1e-3)


def test_a_judge_that_is_stopped_twice_resumes_to_the_unbroken_one(
    encoder, causal_folders, tmp_path, monkeypatch
):
    words = ["data.limit=12", "data.batch_size=16", "trainer.max_steps=9"]
    words += ["--language-model", causal_folders["llama"]]
    train_judge(encoder, tmp_path / "unbroken", *words)
    step, stopped = JudgeTraining.training_step, tmp_path / "stopped"

    def interrupted(module, *arguments):
        if module.global_step in (1, 5):
            signal.raise_signal(signal.SIGTERM)
        return step(module, *arguments)

    monkeypatch.setattr(JudgeTraining, "training_step", interrupted)
    resume = ["resume=true", f"run_dir={stopped}"]
    train_judge(encoder, stopped, *words, exit_code=INTERRUPTED)
    with pytest.raises(UserError, match="or add resume=true"):
        train_judge(encoder, stopped, *words)
    with pytest.raises(UserError, match=r"optim\.lr"):
        command_output(judge, *resume, "optim.lr=1")
    command_output(judge, *resume, exit_code=INTERRUPTED)
    assert torch.load(stopped / "unfinished/checkpoints/last.ckpt", weights_only=False)["global_step"] == 6
    command_output(judge, *resume)
    (_, ours), (_, theirs) = (Judge.open(tmp_path / name) for name in ("stopped", "unbroken"))
    assert ours == theirs and ours["language_model"]
    # A study reuses its scores only while this hash stays the same.
    assert content_hash(stopped) == content_hash(tmp_path / "unbroken")
    assert not (stopped / "unfinished").exists()


def test_a_judge_holds_its_language_model_and_is_blind_to_case_and_spacing(encoder, causal_folders, tmp_path):
    language_model = shutil.copytree(causal_folders["gpt2"], tmp_path / "gpt2")
    train_judge(encoder, tmp_path / "judge", "trainer.max_steps=1", "--language-model", language_model)
    shutil.rmtree(language_model)
    whole, _ = Judge.open(tmp_path / "judge")
    contexts = [["Is it far?"], ["is it far ?"], ["IS IT  FAR?"], ["Hello."]]
    replies = ["I don't know, sir.", "i do n't know , sir .", "I DON ’ T KNOW, SIR.", "I don't know, sir."]
    *same, other = whole.scores(contexts, replies)
    assert same == pytest.approx([same[0]] * 3, abs=1e-4) and other != pytest.approx(same[0], abs=0.01)
    assert replace(whole, gain=None).scores(contexts, replies)[0] != pytest.approx(same[0], abs=0.01)


def test_runs_are_measured_together_and_judges_do_not_mix(encoder, coherence, tmp_path):
    runs = [
        made_up_run(tmp_path / f"seed={seed}", {"seed": seed, "data.tasks": ["en-en", "en-de"]}, dialogues=24)
        for seed in (1, 2)
    ]
    paths = [run.path for run in runs]
    # These runs have no corpus to audit, so only the judge's own training data leaves dialogues novel.
    judged = {"train": read_json(Path(coherence[1].partition("=")[2]) / "judge.json")["train_hash"]}
    for run in runs:
        run.update_record(data=run.read_record()["data"] | {"hashes": judged})
    command_output(measure, *paths, *coherence)
    bertscore_options = [f"metrics.bertscore.model={encoder}", "metrics.bertscore.layer=2"]
    command_output(measure, *paths, "metrics=bertscore", *bertscore_options)
    table = compared(*paths)
    for name in ("coherence", "bertscore"):
        line = table["en-en", "novel", "tiny + knn", name]
        stored = [read_json(run.metrics)["systems"]["knn"]["en-en"]["novel"][name] for run in runs]
        assert (
            float(line["score"]) == pytest.approx(fmean(stored)) and line["low"] and line["p"] and line["sd"]
        )
    assert ("en-de", "all", "tiny", "coherence") not in table and (
        "en-de",
        "all",
        "tiny",
        "bertscore",
    ) in table
    assert "<th>Coherence</th>" in report_text(runs[0])

    moved = shutil.copytree(coherence[1].partition("=")[2], tmp_path / "moved")
    command_output(measure, paths[0], "metrics=coherence", f"metrics.coherence.judge={moved}")
    assert compared(*paths) == table
    command_output(measure, paths[0], *train_judge(encoder, tmp_path / "other", "trainer.max_steps=1"))
    with pytest.raises(UserError, match=r"Coherence comes from different models.*seed=1.*seed=2"):
        compared(*paths)


def test_a_run_of_the_first_release_is_brought_up_to_date_and_is_still_tested_again(coherence, tmp_path):
    run = RunFolder(shutil.copytree(RELEASED / "tuned", tmp_path / "run"))
    before = compared(run.path)
    command_output(measure, run.path, *coherence)
    after = compared(run.path)
    assert {key: after[key] for key in before} == before and (
        "en-en",
        "all",
        "constant",
        "coherence",
    ) in after
    assert "tok:words2" in read_json(run.metrics)["signature"]
    assert "metrics" not in read_json(eval_here(run.path, tmp_path / "again", "knn.k=2").metrics)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Say what to measure"),
        ("metrics=coherence", "Set metrics.coherence.judge"),
        ("metrics=coherence metrics.coherence.judge=nowhere", "nowhere holds no judge"),
        ("metrics=coherence knn=none", "does not accept knn"),
        ("metrics=bertscore metrics.bertscore.model={encoder} metrics.bertscore.layer=3", "from 1 to 2"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(encoder, tmp_path, words, message):
    run = made_up_run(tmp_path, dialogues=2)
    before = run.metrics.read_bytes()
    with pytest.raises(UserError, match=message):
        command_output(measure, run.path, *words.format(encoder=encoder).split())
    assert run.metrics.read_bytes() == before


def test_a_judge_takes_an_empty_folder_and_leaves_none_after_a_mistake(encoder, tmp_path):
    with pytest.raises(UserError, match="Cannot load"):
        train_judge(tmp_path, tmp_path / "judge")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="not empty"):
        train_judge(encoder, encoder)


def test_a_judge_obeys_the_umask(encoder, tmp_path):
    usual = os.umask(0o002)
    try:
        train_judge(encoder, tmp_path, "trainer.max_steps=1", "data.limit=4")
    finally:
        os.umask(usual)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o664, 0o775}


@pytest.mark.parametrize("below", [".", "new"])
def test_a_folder_that_cannot_be_written_is_refused_before_any_model_loads(below):
    with TemporaryDirectory() as folder:
        Path(folder).chmod(0o555)
        compose_config({"data.tasks": "en-en"})  # imports what another user may not be able to read
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(UserError, match=r"Cannot write in .*: Permission denied"):
                train_judge("/absent", Path(folder, below))
        finally:
            os.seteuid(user)


@dataclass
class OwnOptions:
    judge: str = ""


class OwnJudge(Metric):
    def __init__(self, options: OwnOptions):
        self.score_of_all = float(Path(options.judge, "model.bin").read_text())

    def values(self, replies):
        return [self.score_of_all] * len(replies)


@pytest.fixture
def own_judge(tmp_path, monkeypatch):
    """Settings for a user's metric with these weights, always in a folder of one name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "judge").mkdir()

    def settings(weights):
        (tmp_path / "judge" / "model.bin").write_text(weights)
        return [f"metrics.own._target_={__name__}.OwnJudge", "metrics.own.judge=judge"]

    return settings


def test_a_users_own_judges_are_told_apart_by_their_weights(own_judge, tmp_path):
    runs = [made_up_run(tmp_path / str(seed), {"seed": seed}, dialogues=2).path for seed in (1, 2)]
    for run, weights in zip(runs, "12", strict=True):
        command_output(measure, run, *own_judge(weights))
    with pytest.raises(UserError, match="different models"):
        compared(*runs)


def test_one_run_never_holds_the_scores_of_two_judges(own_judge, tmp_path):
    run = train_here(tmp_path / "run", *own_judge("1"), "knn=none", "data.limit=3")
    own_judge("2")
    again = eval_here(run.path, tmp_path / "again", "rerank=mbr", "rerank.candidates=2", config_dir=tmp_path)
    assert {own["en-en"]["all"]["own"] for own in read_json(again.metrics)["systems"].values()} == {2}


def test_bertscore_is_known_by_its_weights_and_layer(encoder, tmp_path):
    def identity(folder, layer=-1):
        return BertScore(BertScoreOptions(str(folder), layer)).identity

    copy = shutil.copytree(encoder, tmp_path / "copy")
    assert identity(encoder) == identity(copy) == identity(copy, 2) != identity(copy, 1)
    BertModel(BertConfig.from_pretrained(copy), add_pooling_layer=False).save_pretrained(copy)
    assert identity(encoder) != identity(copy) == identity(copy)


@pytest.mark.parametrize(
    ("family", "layer"), [("bert", 1), ("bert", 2), pytest.param("roberta", 1, marks=pytest.mark.release)]
)
def test_bertscore_is_that_of_the_authors_package(encoder, tmp_path, family, layer):
    ours = theirs = encoder
    if family == "roberta":
        config = RobertaConfig(vocab_size=50265, initializer_range=0.2, **SHAPE)
        model, ours, theirs = RobertaModel(config), tmp_path / "ours", tmp_path / "theirs"
        # The package asks for the space at each call, which transformers 5 ignores.
        for folder in (ours, theirs):
            model.save_pretrained(folder)
            tokenizer = AutoTokenizer.from_pretrained("facebook/bart-base", add_prefix_space=folder == theirs)
            tokenizer.model_max_length = 510
            tokenizer.save_pretrained(folder)
    rows = made_up_predictions(3, seed=0)
    rows.append(replace(rows[0], prediction=" w1 [UNK] <unk> w2 [SEP] "))
    texts = [row.prediction for row in rows], [row.reference for row in rows]
    expected = 100 * bert_score.score(*texts, model_type=str(theirs), num_layers=layer)[2].numpy()
    metric = BertScore(BertScoreOptions(str(ours), layer, batch_size=5))
    assert metric.values(Replies(rows)) == pytest.approx(expected, abs=1e-3) and np.ptp(expected) > 5
    assert metric.values(Replies([replace(rows[0], prediction=" ")])) == [0]


def test_bertscore_takes_the_packages_model_for_each_language_and_its_layers(encoder, monkeypatch):
    asked = []
    monkeypatch.setattr(bertscore, "load_pretrained", lambda name: asked.append(name) or 1 / 0)
    for language in ("en", "zh", "tr", "de"):
        with pytest.raises(ZeroDivisionError):
            BertScore(BertScoreOptions()).values(
                Replies(made_up_predictions(1, seed=0, task=f"en-{language}"))
            )
        assert asked[-1].endswith(bert_score.utils.lang2model[language])
    layers = {name.rpartition("/")[2]: own for name, own in bert_score.utils.model2layers.items()}
    assert bertscore.LAYERS.items() <= layers.items()
    assert all(name.rpartition("/")[2] in bertscore.LAYERS for name in asked)
