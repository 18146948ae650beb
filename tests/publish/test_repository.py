import subprocess

import pytest

from torchdiet.publish import repository
from torchdiet.publish.repository import find_repository


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("git@github.com:owner/my.book.git", "https://github.com/owner/my.book"),
        ("https://user:secret@github.com/owner/name/", "https://github.com/owner/name"),
        ("ssh://git@github.com/owner/name", "https://github.com/owner/name"),
        ("https://example.org/github.com/owner/name", None),
        ("some/folder", None),
    ],
)
def test_the_option_beats_the_environment_which_beats_a_remote(
    tmp_path, monkeypatch, remote, expected
):
    for command in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    monkeypatch.delenv("GITHUB_REPOSITORY", raising=False)
    assert find_repository(None, tmp_path) == expected
    monkeypatch.setenv("GITHUB_REPOSITORY", "a/b")
    assert find_repository(None, tmp_path) == "https://github.com/a/b"
    assert find_repository("c/d", tmp_path) == "https://github.com/c/d"


def test_an_installed_book_ignores_the_repository_around_its_environment(tmp_path, monkeypatch):
    for command in (["init", "-q"], ["remote", "add", "origin", "git@github.com:reader/own"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True)
    (book := tmp_path / ".venv" / "torchdiet_book").mkdir(parents=True)
    monkeypatch.delenv("GITHUB_REPOSITORY", raising=False)
    monkeypatch.setattr(repository, "git_address", lambda: None)
    assert find_repository(None, book) is None
    monkeypatch.setattr(repository, "git_address", lambda: "https://github.com/a/b.git")
    assert find_repository(None, book) == "https://github.com/a/b"
