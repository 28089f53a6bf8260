import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from datamodules.corpora import dailydialog, downloads, opensubtitles, xdailydialog
from datamodules.dialogue import ReadRequest
from retort_core.errors import UserError

ENGLISH = ReadRequest(None, ("en",))
LINE = b"Hello . __eou__ Hi . __eou__\t1\t1 1\t0 0\n"
ARCHIVE = "/opensubtitles/cleaned_ost.zip"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested.append(self.path)
        if self.path not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content) + self.server.withheld_bytes))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requested, server.withheld_bytes = {}, [], 0
        monkeypatch.setenv("RETORT_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("RETORT_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def small_xdailydialog(mirror, monkeypatch):
    blob_id = hashlib.sha1(f"blob {len(LINE)}\0".encode() + LINE).hexdigest()
    names = list(xdailydialog.OFFICIAL_BLOB_IDS)
    monkeypatch.setattr(xdailydialog, "OFFICIAL_BLOB_IDS", dict.fromkeys(names, blob_id))
    mirror.files = {f"/xdailydialog/{name}": LINE for name in names}


def cached(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def read_opensubtitles():
    return opensubtitles.read(ENGLISH, opensubtitles.OpenSubtitlesOptions())


def test_only_the_needed_languages_are_fetched_and_only_once(small_xdailydialog, mirror, tmp_path, capsys):
    corpus = xdailydialog.read(ReadRequest(None, ("zh",)))
    assert corpus.splits["test"][0].utterances == {"en": ("Hello .", "Hi ."), "zh": ("Hello .", "Hi .")}
    assert not corpus.notes
    output = capsys.readouterr()
    assert not output.out and "zh_train_human.txt" in output.err
    assert xdailydialog.read(ReadRequest(None, ("zh",))) == corpus
    assert len(mirror.requested) == 6
    assert {name[:2] for name in cached(tmp_path)} == {"en", "zh"}


def test_a_damaged_cached_file_is_fetched_again(small_xdailydialog, mirror, tmp_path, warned):
    corpus = xdailydialog.read(ENGLISH)
    (tmp_path / "xdailydialog" / "en_dev_human.txt").write_bytes(LINE[:20])
    assert xdailydialog.read(ENGLISH) == corpus
    assert mirror.requested[3:] == ["/xdailydialog/en_dev_human.txt"]
    assert "damaged" in warned()[0]


def test_a_file_with_another_blob_id_is_not_cached(mirror, tmp_path):
    mirror.files["/xdailydialog/en_train_human.txt"] = LINE
    with pytest.raises(UserError, match=r"gave the wrong file\. en_train_human\.txt has the git blob id"):
        xdailydialog.read(ENGLISH)
    assert not cached(tmp_path)


def test_an_unknown_language_downloads_nothing(mirror):
    with pytest.raises(UserError, match="asks for fr, but XDailyDialog has only de, en, it, zh"):
        xdailydialog.read(ReadRequest(None, ("fr",)))
    assert not mirror.requested


def test_dailydialog_is_checked_by_its_counts(mirror, zipped, tmp_path):
    def serve(split, count):
        text = "a __eou__ b __eou__\n" * count
        mirror.files[f"/dailydialog/{split}.zip"] = zipped({f"{split}/dialogues_{split}.txt": text})

    for split, count in [("train", 11_118), ("validation", 1000), ("test", 999)]:
        serve(split, count)
    with pytest.raises(UserError, match=r"test\.zip holds 999 test dialogues, not 1,000"):
        dailydialog.read(ENGLISH)
    assert cached(tmp_path) == ["train.zip", "validation.zip"]
    serve("test", 1000)
    assert [len(split) for split in dailydialog.read(ENGLISH).splits.values()] == [11_118, 1000, 1000]


def test_opensubtitles_must_hold_dialogues(mirror, zipped, tmp_path):
    mirror.files[ARCHIVE] = zipped({"train.txt": "no dialogue"})
    with pytest.raises(UserError, match="gave the wrong file"):
        read_opensubtitles()
    splits = ("train", "valid", "test")
    mirror.files[ARCHIVE] = zipped({f"dialogs/{split}.txt": f"{split} __eou__ ok" for split in splits})
    assert tuple(each.utterances["en"][0] for (each,) in read_opensubtitles().splits.values()) == splits
    assert cached(tmp_path) == ["cleaned_ost.zip"]


@pytest.mark.parametrize(
    ("content", "withheld", "message"),
    [
        (None, 0, r"Cannot download .*404.*data\.root"),
        (b"\n<!DOCTYPE html><title>Moved</title>", 0, "gave a web page"),
        (b"plain text", 0, r"gave the wrong file\. Cannot unpack cleaned_ost\.zip"),
        (b"PK\x03\x04", 100, "stopped after 4 of 104 bytes"),
        (b"PK\x03\x04", downloads.MAX_DOWNLOAD_BYTES, "larger than the limit"),
    ],
)
def test_a_failed_download_is_explained_and_leaves_nothing(mirror, tmp_path, content, withheld, message):
    mirror.withheld_bytes = withheld
    if content:
        mirror.files[ARCHIVE] = content
    with pytest.raises(UserError, match=message):
        read_opensubtitles()
    assert not cached(tmp_path)
