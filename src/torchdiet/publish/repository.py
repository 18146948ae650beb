"""The repository's public address, which Colab's buttons and install cells need."""

import os
import re
import subprocess
from pathlib import Path

from torchdiet.publish import UsageError
from torchdiet.publish.installed import git_address

_HOST = r"(?:(?:https?|ssh|git)://)?(?:[^@/\s]+@)?github\.com[:/]"
_NAME = r"([A-Za-z0-9-]+/[A-Za-z0-9_.-]+?)(?:\.git)?/?"


def find_repository(option: str | None, checkout: Path) -> str | None:
    """`https://github.com/OWNER/NAME` from the option, the environment or a remote, or None."""
    if given := option or os.environ.get("GITHUB_REPOSITORY"):
        if not (match := re.fullmatch(f"(?:{_HOST})?{_NAME}", given)):
            raise UsageError(f"{given!r} is not a GitHub repository; write it as OWNER/NAME")
        return f"https://github.com/{match[1]}"
    for address in _addresses(checkout):
        if match := re.fullmatch(_HOST + _NAME, address):
            return f"https://github.com/{match[1]}"
    return None


def _addresses(checkout: Path) -> list[str]:
    """A clone's remotes, `origin` first; for any other copy, the address it was installed from."""
    # Not git's own search upwards: an environment often lies inside the reader's own repository.
    if not (checkout / ".git").exists():
        return [git_address() or ""]
    command = ["git", "-C", str(checkout), "config", "--get-regexp", r"^remote\..*\.url$"]
    try:
        remotes = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    except OSError:  # no git
        return []
    remotes.sort(key=lambda line: not line.startswith("remote.origin."))
    return [remote.split()[-1] for remote in remotes]
