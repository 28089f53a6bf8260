import gzip
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retort_core import lines as lines_module
from retort_core.errors import UserError
from retort_core.lines import MAX_LINE_CHARACTERS, decode_lines, read_lines

LINE = st.text("a \té你😀\x1f\x8b\x85\u2028\u0a0d\u0d0a\ufffd", max_size=20)


def decode(data):
    return list(decode_lines(io.BytesIO(data), "chats.txt"))


@given(
    lines=st.lists(LINE, max_size=8),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_every_way_of_saving_gives_the_same_lines(lines, encoding, end, pack):
    text = "\ufeff" + "".join(line + end for line in lines)
    assert decode(pack(text.encode(encoding))) == lines


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["Grüß dich\n\n一起去 ok", "你好吗\n我很好，谢谢", "Привет\nКак дела?"])
def test_wide_text_with_no_byte_order_mark_needs_its_encodings_name(encoding, text):
    with pytest.raises(UserError, match=r"chats\.txt, line \d: .*data\.encoding"):
        decode(text.encode(encoding))
    assert list(decode_lines(io.BytesIO(text.encode(encoding)), "a", encoding)) == text.split("\n")


@pytest.mark.parametrize("shift", range(4))
def test_the_encoding_is_known_wherever_the_first_block_ends(shift):
    lines = ["x" * shift, *["😊😊😊"] * 10_000]
    assert decode("\n".join(lines).encode("utf-16")) == lines


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-16-be"])
def test_a_named_encoding_is_used_and_its_faults_have_a_line(encoding):
    data = ("山川\n" * 30_000).encode(encoding)
    assert list(decode_lines(io.BytesIO(data), "a", encoding)) == ["山川"] * 30_000
    with pytest.raises(UserError, match=f"line 30001: these bytes are not {encoding}"):
        list(decode_lines(io.BytesIO(data + "山".encode(encoding)[:1]), "a", encoding))


def test_unicode_separators_do_not_end_a_line():
    line = "a\u2028b\u2029c\x85d\x0be\x0cf\x1cg"
    assert decode(f"{line}\nnext".encode()) == [line, "next"]


def test_joined_files_lose_each_byte_order_mark():
    assert decode("one\n".encode("utf-8-sig") + "two\n".encode("utf-8-sig")) == ["one", "two"]


@pytest.mark.parametrize("shift", range(4))
def test_characters_and_line_ends_survive_block_boundaries(shift):
    lines = ["x" * shift, *["é"] * 70_000]
    assert decode("\r\n".join(lines).encode()) == lines


@pytest.mark.parametrize(
    ("data", "line"),
    [
        ("ok\r\nok\r\ncafé\r\n".encode("cp1252"), 3),
        ("ok\n你好吗\n".encode("gbk"), 2),
        (b"ok\n" * 50_000 + b"\xff", 50_001),
        ("ok\nab".encode("utf-16")[:-1], 2),
        (b"first line\nsecond\0line\n", 2),
    ],
    ids=["windows-1252", "gbk", "deep", "half-a-character", "nul"],
)
def test_undecodable_bytes_name_their_line(data, line):
    with pytest.raises(UserError, match=f"chats.txt, line {line}: .*UTF-8"):
        decode(data)


def test_line_limit_is_exact_and_stops_reading():
    assert len(decode(b"x" * MAX_LINE_CHARACTERS + b"\ny")) == 2
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        decode(b"ok\n" + b"x" * (MAX_LINE_CHARACTERS + 1) + b"\n")

    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"x" * len(buffer)
            return len(buffer)

    with pytest.raises(UserError, match="line 1: longer than the limit"):
        list(decode_lines(Endless(), "endless"))


def test_a_gzip_bomb_is_refused_before_any_line_is_worked_on():
    bomb = gzip.compress((b"x" * 1023 + b"\n") * 16_384) * 100
    count = 0
    with pytest.raises(UserError, match="times its packed size"):
        for _ in decode_lines(io.BytesIO(bomb), "bomb.gz"):
            count += 1
    assert count == 0


def test_unpacked_size_limit(monkeypatch):
    monkeypatch.setattr(lines_module, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(UserError, match="limit of 1 MiB"):
        decode(gzip.compress(b"some text\n" * 200_000))


def test_cut_gzip_and_other_formats_are_named():
    with pytest.raises(UserError, match=r"chats\.txt is damaged or cut short"):
        decode(gzip.compress(b"hello\n" * 100)[:-9])
    with pytest.raises(UserError, match=r"line 1: .*Save the file as UTF-8 text or CSV"):
        decode(b"PK\x03\x04\x14\0rest")


def test_paths(tmp_path):
    path = tmp_path / "données (1).txt"
    with pytest.raises(UserError, match=re.escape(f"Cannot read {path}")):
        read_lines(path)
    with pytest.raises(UserError, match="Cannot read"):
        read_lines(tmp_path)
    path.write_bytes(b"")
    assert read_lines(path) == []
    path.write_bytes(b" a \n\n")
    assert read_lines(path) == [" a ", ""]
