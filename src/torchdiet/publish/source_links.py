"""A Sphinx extension that mends the `[docs]` links in the pages of source code.

viewcode assumes that all objects of a module are documented under one prefix. Ours are not:
`torchdiet.edit` returns a `torchdiet.editing.Editor`.
"""

import re
from typing import Any

from sphinx.application import Sphinx

_LINK = re.compile(r'(id="([\w.]+)">\s*<a class="viewcode-back" href="[^"#]*#)([\w.]+)')


def setup(app: Sphinx) -> dict[str, bool]:
    """Sphinx's entry point."""
    app.connect("html-page-context", _mend)
    return {"parallel_read_safe": True}


def _mend(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: Any) -> None:
    if not page.startswith("_modules/"):
        return
    module = page.removeprefix("_modules/").replace("/", ".")
    objects = app.env.domaindata["py"]["objects"]

    def with_real_anchor(link: re.Match[str]) -> str:
        entry = objects.get(f"{module}.{link[2]}") or objects.get(f"torchdiet.{link[2]}")
        return link[1] + (entry.node_id if entry else link[3])

    context["body"] = _LINK.sub(with_real_anchor, context["body"])
