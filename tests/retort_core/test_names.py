import re
import zlib

from hypothesis import example, given
from hypothesis import strategies as st

from retort_core.files import write_text
from retort_core.names import file_name, shortened

NAMES = st.text("a_ /对😀𠀀", max_size=120) | st.text("对𠀀", min_size=55, max_size=110)


def file_name_of_release_4(name):
    safe = re.sub(r"[^\w.=-]+", "_", name).strip("._")[:100]
    return safe if safe == name.replace(" ", "_") else f"{safe}-{zlib.crc32(name.encode()):08x}"


@given(NAMES, st.integers(0, 20))
@example("对" * 85, 0)
@example("对" * 85, 1)
def test_a_file_name_fits_and_changes_only_if_it_did_not_fit_before(name, spare_bytes):
    ours, earlier = file_name(name, spare_bytes), file_name_of_release_4(name)
    assert len(ours.encode()) + spare_bytes <= 255
    assert (ours == earlier) == (len(earlier.encode()) + spare_bytes <= 255)


def test_names_that_differ_after_the_cut_get_files_of_their_own(tmp_path):
    for ending in "ab":
        write_text(tmp_path / f"{file_name('对' * 90 + ending, spare_bytes=4)}.svg", ending)
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["a", "b"]


@given(NAMES)
def test_a_name_is_shortened_only_if_it_is_too_long(name):
    short = shortened(name, 64)
    assert len(short.encode()) <= 64 and (short == name) == (len(name.encode()) <= 64)
    assert name.startswith(short[:-9]) and short != shortened(f"{name}!", 64)
