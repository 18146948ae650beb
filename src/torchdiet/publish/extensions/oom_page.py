"""A Sphinx extension for "Read your error": the page's scripts, and its calculator's figures.

No other page loads the scripts, and a book without the page makes no figures.
"""

import json
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

_PAGE = "book/out_of_memory"
_SCRIPTS = ("element", "parse", "verdict", "other", "picture", "reader", "peaks", "calculator")


def setup(app: Sphinx) -> dict[str, bool]:
    """Sphinx's entry point."""
    app.add_directive("calculator-figures", _Figures)
    app.connect("html-page-context", _add_files)
    return {"parallel_read_safe": True}


class _Figures(SphinxDirective):
    """Writes the figures into the page itself, since a page at file:// cannot fetch them."""

    def run(self) -> list[nodes.Node]:
        from torchdiet.publish.extensions.calculator import figures

        data = json.dumps(figures(), separators=(",", ":"))
        script = f'<script type="application/json" id="fit-figures">{data}</script>'
        return [nodes.raw("", script, format="html")]


def _add_files(app: Sphinx, page: str, *_: Any) -> None:
    if page == _PAGE:
        app.add_css_file("oom.css")
        for name in _SCRIPTS:
            app.add_js_file(f"oom_{name}.js")
