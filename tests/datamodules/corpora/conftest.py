import io
import zipfile

import pytest

from datamodules.corpora import custom
from datamodules.corpora.custom import CustomOptions
from datamodules.corpora.sources import Source
from tests.datamodules.corpora.containers import CONTAINERS


@pytest.fixture
def write(tmp_path):
    """Writes {relative name: text or bytes} into the test's folder, and returns that folder."""

    def write_files(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return write_files


@pytest.fixture(scope="session")
def zipped():
    def zip_files(files):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return buffer.getvalue()

    return zip_files


@pytest.fixture
def warned(caplog):
    """Gives the warnings logged so far."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def read(write):
    def read(name, content, **settings):
        return custom.read_file(Source(write({name: content}) / name), CustomOptions(**settings))

    return read


@pytest.fixture(params=["a.jsonl", "a.csv", "a.parquet"])
def read_records(request, read):
    return lambda records, **settings: read(request.param, CONTAINERS[request.param](records), **settings)
