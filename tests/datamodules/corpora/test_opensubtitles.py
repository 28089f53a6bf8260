import gzip

import pytest

from datamodules.corpora import opensubtitles
from datamodules.corpora.opensubtitles import OpenSubtitlesOptions
from datamodules.dialogue import ReadRequest
from retort_core.errors import UserError


def read(root, **settings):
    options = OpenSubtitlesOptions(**settings)
    return opensubtitles.read(ReadRequest(root, (options.language,)), options)


def texts(corpus, language="en"):
    return sorted(each.utterances[language] for split in corpus.splits.values() for each in split)


@pytest.mark.parametrize(("name", "pack"), [("fr.txt", bytes), ("OpenSubtitles.raw.FR.gz", gzip.compress)])
def test_subtitles_are_cut_into_windows_that_do_not_overlap(write, name, pack):
    root = write({name: pack("\r\n\r\n".join("abcdefghijk").encode())})
    corpus = read(root, window=3, language="FR")
    assert texts(corpus, "fr") == [tuple("abc"), tuple("def"), tuple("ghi"), tuple("jk")]


def test_a_last_lone_subtitle_is_reported(write, warned):
    assert len(texts(read(write({"en.txt": "\n".join("abcdefg")}), window=2))) == 3
    assert "en.txt, line 7: left out" in warned()[0]


def test_reading_stops_at_max_windows_and_says_so(write):
    root = write({"en.txt": "\n".join("abcdefghij")})
    cut, whole = read(root, window=2, max_windows=3), read(root, window=2, max_windows=5)
    assert texts(cut) == [tuple("ab"), tuple("cd"), tuple("ef")]
    assert "Only the first 3 were read" in " ".join(cut.notes)
    assert "Only the first" not in " ".join(whole.notes)


def test_dialogue_files_win_over_pair_files(write):
    files = {f"dialogs/{split}.txt": f"{split} __eou__ ok __eou__ " for split in ("train", "valid", "test")}
    corpus = read(write(files | {"train.txt": "context\tresponse\n" * 9, "README.txt": "About"}))
    assert texts(corpus) == [("test", "ok"), ("train", "ok"), ("valid", "ok")]


def test_a_file_of_both_kinds_is_refused(write):
    with pytest.raises(UserError, match=r"line 61: found __eou__, but .* one subtitle per line"):
        read(write({"en.txt": "hello\n" * 60 + "a __eou__ b\n"}))


@pytest.mark.parametrize(("key", "value"), [("window", 1), ("max_windows", 0), ("language", "English")])
def test_bad_settings_name_their_key(key, value):
    with pytest.raises(UserError, match=f"data.{key} must be"):
        OpenSubtitlesOptions(**{key: value})


def test_the_real_files_give_train_from_valid_and_keep_test(corpora):
    corpus = read(corpora / "opensubtitles")
    assert [len(split) for split in corpus.splits.values()] == [1791, 209, 2000]
    assert sum(map(len, corpus.splits["test"])) == 14_572
    assert "no train split" in corpus.notes[0]
