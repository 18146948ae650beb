"""The notebooks that Colab opens: the chapters, with the repository's address filled in."""

import json
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from torchdiet.publish.book import Book

BRANCH = "colab"  # the publishing workflow pushes the copies here
_NO_ADDRESS = 'REPOSITORY = ""'


def write_copies(book: Book, repository: str, folder: Path) -> None:
    """Write each chapter into `folder`, with no outputs."""
    for chapter in book.chapters:
        nbformat.write(with_address(book.read(chapter), repository), folder / f"{chapter}.ipynb")


def with_address(notebook: NotebookNode, repository: str | None) -> NotebookNode:
    """Tell the install cell where the library is."""
    first = notebook.cells[0]
    first.source = first.source.replace(_NO_ADDRESS, f"REPOSITORY = {json.dumps(repository or '')}")
    notebook.metadata.pop("jupytext", None)  # this copy has no paired script
    return notebook
