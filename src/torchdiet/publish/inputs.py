"""The reader's own files, which the parameters `image` and `labels` name."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchdiet.lab.scans import load_pair
from torchdiet.publish import UsageError

FILE_PARAMETERS = ("image", "labels")


def with_checked_files(given: Mapping[str, str]) -> dict[str, str]:
    """`given` with absolute paths, since chapters run elsewhere. A bad file is refused now."""
    if not (named := {name: given[name] for name in FILE_PARAMETERS if given.get(name)}):
        return dict(given)
    try:
        load_pair(*(named.get(name, "") for name in FILE_PARAMETERS))
        paths = {name: str(Path(text).expanduser().absolute()) for name, text in named.items()}
        for path in paths.values():
            path.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"a notebook cannot hold the path {error.object!r}; rename it") from None
    except (OSError, ValueError, RuntimeError) as error:  # the last for an unknown ~user
        raise UsageError(error) from None
    return {**given, **paths}


def digests(parameters: Mapping[str, Any]) -> dict[str, str]:
    """A checksum for each file that `parameters` names, so that `--reuse` notices a change."""
    found = {}
    for name in FILE_PARAMETERS:
        if parameters.get(name):
            with open(parameters[name], "rb") as file:
                found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found
