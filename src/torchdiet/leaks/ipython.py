"""The inside of IPython: its hidden references to outputs and errors."""

import re
import sys
from typing import Any, NamedTuple

_UNDERSCORES = ("_", "__", "___")


class ShellReference(NamedTuple):
    """A reference that the shell keeps, as `table[key]`.

    Attributes:
        name: The name by which the user knows it, such as "Out[3]", or "" if it has none.
        blank: The value that replaces it when it is cleared, or `...` to remove the key instead.
    """

    table: dict[Any, Any]
    key: Any
    name: str = ""
    blank: Any = ...

    def clear(self) -> None:
        """Drop the reference."""
        if self.blank is ...:
            self.table.pop(self.key, None)
        else:
            self.table[self.key] = self.blank


def is_set_by_shell(shell: Any, name: str) -> bool:
    """Whether IPython put this name into the namespace. After `for _ in ...`, `_` is the user's."""
    return name in shell.user_ns_hidden and shell.user_ns_hidden[name] is shell.user_ns[name]


def output_references(shell: Any) -> list[ShellReference]:
    """Every reference to the results of earlier cells: `Out[3]`, `_3`, `_`, `__` and `___`."""
    history = shell.history_manager.output_hist
    found = [ShellReference(history, number, f"Out[{number}]") for number in history]
    for name in shell.user_ns_hidden:
        if re.fullmatch(r"_{1,3}|_\d+", name):
            # `_`, `__` and `___` are set to "" and not removed. IPython stops updating them unless
            # all its copies of them exist and agree.
            shown, blank = (name, "") if name in _UNDERSCORES else ("", ...)
            found.append(ShellReference(shell.user_ns_hidden, name, blank=blank))
            if name in shell.user_ns and is_set_by_shell(shell, name):
                found.append(ShellReference(shell.user_ns, name, shown, blank))
    found += [ShellReference(vars(shell.displayhook), name, blank="") for name in _UNDERSCORES]
    return [reference for reference in found if reference.key in reference.table]


def error_references(shell: Any) -> list[ShellReference]:
    """Every reference to the last exception and its traceback."""
    names = ("last_exc", "last_value", "last_traceback", "last_type")
    found = [ShellReference(vars(sys), name) for name in names]
    found.append(ShellReference(vars(shell.InteractiveTB), "tb", blank=None))
    return [reference for reference in found if reference.key in reference.table]
