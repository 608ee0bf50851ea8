import pytest

from tests.support.launchers import ENVIRONMENT


@pytest.fixture(autouse=True)
def _in_a_project_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # An edit within a second might otherwise go unseen.
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
