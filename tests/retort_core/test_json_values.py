import pytest

from datamodules.contexts import read_contexts
from datamodules.corpora.custom import CustomOptions, read
from datamodules.corpora.custom.values import list_in
from datamodules.dialogue import ReadRequest
from datamodules.example_files import ExampleFile
from retort_core.errors import UserError
from retort_core.files import read_json

READERS = {
    "corpus": lambda path: read(ReadRequest(path, ("en",)), CustomOptions()),
    "contexts": read_contexts,
    "replies": lambda path: ExampleFile(path).records,
    "record": read_json,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("depth", "gap"), [(900, ""), (900, "\n"), (9000, "")])
def test_json_that_is_nested_deeply_gets_a_short_message(tmp_path, reader, depth, gap):
    (tmp_path / "deep.json").write_text(f'{{"dialogue": {gap}{"[" * depth}"Hi"{"]" * depth}}}')
    with pytest.raises(UserError, match=r"deep\.json.*(nested|recursion)") as refusal:
        READERS[reader](tmp_path / "deep.json")
    assert len(str(refusal.value)) < len(str(tmp_path)) + 150


def test_a_list_that_is_nested_deeply_in_a_cell_is_no_list():
    assert list_in("[" * 900 + '"Hi"' + "]" * 900) is None and list_in('[["Hi"]]') == [["Hi"]]
