import gzip

import pytest

from datamodules.corpora import xdailydialog
from datamodules.corpora.labelled import read_with_inline_labels
from datamodules.corpora.sources import Source
from datamodules.dialogue import ACTS, EMOTIONS, TOPICS, Dialogue, ReadRequest
from retort_core.errors import UserError

ENGLISH = "Any news ? __eou__ None . __eou__\t10\t2 1\t0 5\n"
GERMAN = "Gibt's Neues?__eou__Nö.\t10\t2 1\t0 5\n"


def layout(english=ENGLISH, german=GERMAN):
    """All three splits, with the given text as the test files."""
    files = {}
    for split in ("train", "dev"):
        files |= {f"en_{split}_human.txt": ENGLISH, f"de_{split}_human.txt": GERMAN}
    return files | {"en_test_human.txt": english, "de_test_human.txt": german}


def read(root, *languages, seed=0):
    return xdailydialog.read(ReadRequest(root, languages or ("de",), seed))


def test_reads_text_labels_and_english_too(write, warned):
    (dialogue,) = read(write(layout())).splits["test"]
    assert dialogue.utterances == {"en": ("Any news ?", "None ."), "de": ("Gibt's Neues?", "Nö.")}
    assert TOPICS[dialogue.topic] == "finance"
    assert [ACTS[act] for act in dialogue.acts] == ["question", "inform"]
    assert [EMOTIONS[emotion] for emotion in dialogue.emotions] == ["none", "sadness"]
    assert not dialogue.bad_labels and not warned()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("DE_Test_Human.TXT", GERMAN),
        ("de_test_human.txt.gz", gzip.compress(GERMAN.encode())),
        ("de_test_human.txt", ("\r\n" + GERMAN.replace("\n", " \t\r\n\r\n")).encode("utf-16")),
        ("de_test_human.txt", '"Gibt\'s Neues?__EOU__Nö."\t"10"\t"2 1"\t"0 5"'),
    ],
    ids=["case", "gzip", "windows", "spreadsheet"],
)
def test_resaved_files_read_the_same(write, warned, name, content):
    files = layout()
    clean = read(write({f"clean/{key}": text for key, text in files.items()}) / "clean")
    del files["de_test_human.txt"]
    root = write({f"données/{key}": text for key, text in (files | {name: content}).items()}) / "données"
    assert read(root, " DE").splits == clean.splits
    assert not warned()


def test_tabs_and_unicode_separators_stay_in_their_utterance(write):
    root = write(layout(german="a\tb\u2028c __eou__ d\te\t10\t2 1\t0 5\n"))
    assert read(root).splits["test"][0].utterances["de"] == ("a\tb\u2028c", "d\te")


def test_bad_labels_keep_the_dialogue_with_one_warning_per_file(write, warned):
    labels = ["1\t1 1\t0 0", "1\t1\t0 0", "1\t1 5\t0 0", "11\t1 1\t0 0", ""]
    text = "".join(f"a __eou__ b\t{fields}\n" for fields in labels)
    dialogues = read(write(layout(text, text))).splits["test"]
    assert [(each.topic, each.acts, each.emotions, each.bad_labels) for each in dialogues] == [
        (0, (0, 0), (0, 0), False),
        (0, None, None, True),
        (0, None, None, True),
        (None, (0, 0), (0, 0), True),
        (None, None, None, True),
    ]
    english, german = warned()
    assert "en_test_human.txt, lines 2, 3, 4, 5:" in english
    assert "de_test_human.txt, lines 2, 3, 4, 5:" in german


def test_labels_that_differ_between_languages_are_reported(write, warned):
    assert read(write(layout(german=GERMAN.replace("10", "3")))).splits["test"][0].topic == 9
    assert "de_test_human.txt, line 1: the labels differ" in warned()[0]


@pytest.mark.parametrize(
    ("german", "message"),
    [
        (GERMAN * 2, r"en_test_human.txt has 1 lines of text and .*de_test_human.txt has 2"),
        ("a __eou__ " + GERMAN, r"de_test_human.txt, line 1: the number of turns .*en_test_human.txt"),
        (GERMAN.replace("\t", ";"), r"line 1: the labels must be separated from the text by tabs"),
        ("<html>Not found</html>", r"de_test_human.txt holds no dialogues"),
    ],
)
def test_files_that_cannot_be_aligned_are_refused(write, german, message):
    with pytest.raises(UserError, match=message):
        read(write(layout(german=german)))


def test_a_rare_unequal_turn_count_costs_only_its_dialogue(write, warned):
    corpus = read(write(layout(ENGLISH * 100, GERMAN * 99 + "a__eou__b__eou__c\t1\t1 1 1\t0 0 0")))
    assert len(corpus.splits["test"]) == 99
    assert "de_test_human.txt, line 100: the number of turns" in warned()[0]
    assert "languages have different numbers of turns: 1." in corpus.notes[0]


def test_missing_languages_and_files_are_named(write):
    root = write(layout())
    with pytest.raises(UserError, match=r"asks for fr, but .* has only de, en"):
        read(root, "fr")
    (root / "de_dev_human.txt").unlink()
    with pytest.raises(UserError, match=r"en_dev_human\.txt has no counterpart in de"):
        read(root)


def test_a_repository_archive_is_read_from_its_split_files(write, zipped):
    files = {f"repo/data/{name}": text for name, text in layout().items()}
    root = write(
        {"repo.zip": zipped(files | {"repo/data/1k_part_data/dialogues_text_En.txt": "x __eou__ y"})}
    )
    assert read(root / "repo.zip", "en").splits["train"] == [
        Dialogue({"en": ("Any news ?", "None .")}, 9, (1, 0), (0, 5))
    ]


def test_two_releases_side_by_side_are_not_mixed(write):
    root = write({f"{folder}/{name}": text for folder in "ab" for name, text in layout().items()})
    with pytest.raises(UserError, match=r"Both .* could be the file to read"):
        read(root)


@pytest.mark.parametrize(
    ("folder", "language", "sizes", "bad"),
    [("xdailydialog-3lang", "it", [8020, 995, 996], 3), ("xdailydialog-4lang", "zh", [992, 995, 996], 1)],
)
def test_real_split_files(corpora, folder, language, sizes, bad):
    corpus = read(corpora / folder, language)
    assert [len(split) for split in corpus.splits.values()] == sizes
    assert sum(each.bad_labels for each in corpus.splits["train"]) == bad
    assert sum(len(each) - 1 for each in corpus.splits["test"]) == 6720
    assert "differ from XDailyDialog's official" in corpus.notes[0]


def test_real_dev_and_test_files_have_the_official_blob_ids(corpora):
    for name, expected in xdailydialog.OFFICIAL_BLOB_IDS.items():
        found = xdailydialog.blob_id(xdailydialog.Source(corpora / "xdailydialog-4lang" / name))
        assert (found == expected) == ("train" not in name)


def test_real_side_files_give_all_languages_one_split(corpora, warned):
    def english(corpus):
        return [[each.utterances["en"] for each in split] for split in corpus.splits.values()]

    root = corpora / "xdailydialog-sidecar"
    chinese = read(root, "zh")
    (warning,) = warned()
    assert "lines 28, 182, 724, 817, 866, 999:" in warning
    assert sum(map(len, chinese.splits.values())) == 1000
    assert english(chinese) == english(read(root, "de", "it")) != english(read(root, "zh", seed=1))


def test_a_title_a_total_and_a_spreadsheets_numbers_change_nothing(write):
    line = "Tea? __eou__ Please. __eou__\t{}\t2 1\t0 4\n"
    root = write(
        {"clean.txt": line.format(3), "saved.txt": f"Our chats\n{line.format('3.00E+00')}Total\t3\n"}
    )
    clean, saved = (
        list(read_with_inline_labels(Source(root / name), "en").values())
        for name in ("clean.txt", "saved.txt")
    )
    assert saved == clean and clean[0].topic == 2
