import pytest

from tests.support import sources


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return sources.write_files(tmp_path_factory.mktemp("corpora"))
