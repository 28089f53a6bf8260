import pytest

from datamodules.corpora import dailydialog
from datamodules.dialogue import Dialogue, ReadRequest
from retort_core import lines
from retort_core.errors import UserError

NAMES = {"train": "train", "valid": "validation", "test": "test"}
EXPECTED = {
    split: [Dialogue({"en": (f"Is this {name} ?", "Yes .")}, None, (1, 0), (0, 4))]
    for split, name in NAMES.items()
}


def split_files(name):
    return {
        f"{name}/dialogues_{name}.txt": f"Is this {name} ? __eou__ Yes . __eou__\n",
        f"{name}/dialogues_act_{name}.txt": "2 1 \n",
        f"{name}/dialogues_emotion_{name}.txt": "0 4 \n",
    }


def read(root, language="en"):
    return dailydialog.read(ReadRequest(root, (language,)))


@pytest.fixture
def archives(zipped):
    return {f"{name}.zip": zipped(split_files(name)) for name in NAMES.values()}


def test_split_archives(write, archives):
    assert read(write(archives)).splits == EXPECTED


def test_the_outer_archive(write, zipped, archives):
    inside = {f"ijcnlp_dailydialog/{name}": content for name, content in archives.items()}
    inside |= {"ijcnlp_dailydialog/dialogues_text.txt": "a __eou__ b", "__MACOSX/._train.zip": b"\0\5"}
    root = write({"ijcnlp_dailydialog.zip": zipped(inside)})
    assert read(root / "ijcnlp_dailydialog.zip").splits == read(root).splits == EXPECTED


def test_an_unpacked_folder_wins_over_its_archive(write, zipped, archives):
    stale = zipped({"train/dialogues_train.txt": "old __eou__ text"})
    assert read(write(archives | {"train.zip": stale} | split_files("train"))).splits == EXPECTED


def test_the_unsplit_files_are_divided_and_have_topics(write):
    text = "".join(f"q{index} __eou__ a{index} __eou__\n" for index in range(10))
    corpus = read(write({"dialogues_text.txt": text, "dialogues_topic.txt": "8\n" * 10}))
    assert [len(split) for split in corpus.splits.values()] == [7, 2, 1]
    assert {(each.topic, each.acts, each.bad_labels) for each in corpus.splits["train"]} == {(7, None, False)}


def test_no_member_is_written_anywhere(write, zipped, archives, tmp_path, monkeypatch):
    hostile = zipped({f"../{name}": text for name, text in split_files("test").items()})
    write({f"corpus/{name}": content for name, content in (archives | {"test.zip": hostile}).items()})
    monkeypatch.chdir(tmp_path / "corpus")
    before = set(tmp_path.rglob("*"))
    assert read(tmp_path / "corpus").splits == EXPECTED
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.zip": "<html>Moved</html>"}, r"Cannot unpack .*train\.zip"),
        ({"notes.txt": "nothing"}, "holds no DailyDialog files"),
        (
            split_files("train") | {"train/dialogues_act_train.txt": "2 1\n2 1\n"},
            r"dialogues_train.txt has 1 lines of text and .*dialogues_act_train.txt has 2",
        ),
    ],
)
def test_wrong_files_are_named(write, files, message):
    with pytest.raises(UserError, match=message):
        read(write(files))


def test_a_damaged_member_is_named(write, archives):
    damaged = bytearray(archives["test.zip"])
    damaged[60] ^= 0xFF
    with pytest.raises(UserError, match=r"test\.zip/test/dialogues_test\.txt.*damaged"):
        read(write(archives | {"test.zip": bytes(damaged)}))


def test_oversized_archives_are_refused(write, zipped, monkeypatch):
    root = write({"train.zip": zipped({"dialogues_train.txt": b"\n" * (17 << 20)})})
    with pytest.raises(UserError, match="times its packed size"):
        read(root)
    monkeypatch.setattr(lines, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(UserError, match=r"train\.zip unpacks to more than the limit of 1 MiB"):
        read(root)


def test_wrong_requests(tmp_path):
    with pytest.raises(UserError, match="asks for de, but DailyDialog has only en"):
        read(tmp_path, "de")
    with pytest.raises(UserError, match=r"data\.root: .*absent does not exist"):
        read(tmp_path / "absent")


def test_the_real_archives(corpora, warned):
    corpus = read(corpora / "dailydialog")
    assert [len(split) for split in corpus.splits.values()] == [11_118, 1000, 1000]
    assert [index + 1 for index, each in enumerate(corpus.splits["train"]) if each.bad_labels] == [7852]
    (warning,) = warned()
    assert "dialogues_train.txt, line 7852:" in warning
    assert not corpus.notes
