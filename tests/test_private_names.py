"""Private PyTorch names appear only in `torchdiet._torch_private`.

Python's syntax does not say what type an object has, so the check is cautious. It reports every
private attribute that torchdiet does not define itself, and those that modules and tensors have.
"""

import ast
import re
from pathlib import Path

import pytest
import torch

import torchdiet

SOURCE = Path(torchdiet.__file__).parent
OF_MODULES, OF_TENSORS = set(dir(torch.nn.Module())), set(dir(torch.Tensor))
DOCUMENTED_BY_PYTHON = {"_asdict", "_fields", "_make", "_replace", "_getframe", "_current_frames"}
# One of IPython's, one of batchgenerators' and one of nnU-Net's.
OF_OTHER_LIBRARIES = {"_filename_map", "_finish", "_manage_input_and_output_lists"}
TAKE_A_NAME = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "patched_attribute"}


def is_private(name):
    return bool(re.match(r"_(?!_\w+__$)\w", name))


def is_private_torch_path(path):
    root, *rest = path.split(".")
    return root == "torch" and any(map(is_private, rest))


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def members_defined_in(tree):
    """The names that classes define, in their bodies or on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_self(node.value):
            if isinstance(node.ctx, ast.Store):
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.FunctionDef):
                    yield statement.name
                elif isinstance(statement, ast.Assign | ast.AnnAssign):
                    names = (n for n in ast.walk(statement) if isinstance(n, ast.Name))
                    yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def imported_paths(node):
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return {
        alias.asname or alias.name.partition(".")[0]: prefix + alias.name for alias in node.names
    }


def private_uses(tree, own_members):
    """Each line and name at which this code may use a private part of PyTorch."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    paths = {name: path for node in imports for name, path in imported_paths(node).items()}
    for node in imports:
        for alias in node.names:
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if is_private_torch_path(path):
                yield node.lineno, path

    def is_suspect(owner, name):
        if not is_private(name) or name in DOCUMENTED_BY_PYTHON | OF_OTHER_LIBRARIES:
            return False
        root = owner
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name) and root.id in paths:  # the import says whose name it is
            return paths[root.id].partition(".")[0] == "torch"
        if name in OF_MODULES or (name in OF_TENSORS and not is_self(owner)):
            return True
        return name not in own_members

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_suspect(node.value, node.attr):
            yield node.lineno, node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            of_torch = is_private(node.value) and node.value in OF_MODULES | OF_TENSORS
            if of_torch or is_private_torch_path(node.value):
                yield node.lineno, node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in TAKE_A_NAME:
            for argument in node.args[:2]:
                text = argument.value if isinstance(argument, ast.Constant) else None
                for name in text.split(".") if isinstance(text, str) else ():
                    if is_suspect(node.args[0], name):
                        yield node.lineno, name


def uses_in_sample(code):
    tree = ast.parse(code)
    return {name for _, name in private_uses(tree, set(members_defined_in(tree)))}


def test_no_other_package_uses_a_private_torch_name():
    trees = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    own = {name for tree in trees.values() for name in members_defined_in(tree)}
    uses = {
        f"{path}:{line} {name}"
        for path, tree in trees.items()
        if path.parent.name != "_torch_private"
        for line, name in private_uses(tree, own)
    }
    assert not uses, "move these to torchdiet/_torch_private:\n" + "\n".join(sorted(uses))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("import torch._dynamo, torch.nn", "torch._dynamo"),
        ("import torch.utils._pytree as pytree", "torch.utils._pytree"),
        ("from torch import _C", "torch._C"),
        ("from torch.utils import _pytree as pytree", "torch.utils._pytree"),
        ("from torch._ops import OpOverload", "torch._ops.OpOverload"),
        ("def f():\n from torch.nn.modules.conv import _ConvNd", "torch.nn.modules.conv._ConvNd"),
        ("import torch; torch._C.Graph", "_C"),
        ("import torch as t; t._lazy_clone(x)", "_lazy_clone"),
        ("import torch.nn.functional as F; F._canonical_mask", "_canonical_mask"),
        ("from torch import nn; nn.modules.batchnorm._BatchNorm", "_BatchNorm"),
        ("import torch; alias = torch.autograd; alias._get_sequence_nr()", "_get_sequence_nr"),
        ("import torch; getattr(torch, '_C', None)", "_C"),
        ("hasattr(node, '_raw_saved_result')", "_raw_saved_result"),
        ("operator.attrgetter('grad_fn._sequence_nr')", "_sequence_nr"),
        ("importlib.import_module('torch._inductor')", "torch._inductor"),
        ("model._buffers", "_buffers"),
        ("vars(model)['_buffers']", "_buffers"),
        ("op._schema", "_schema"),
        ("class A(Base):\n def f(self): self._modules = {}", "_modules"),
        ("class A:\n def _get_name(self): return self.model._get_name()", "_get_name"),
        ("class A:\n def f(self, x): self._version = x._version", "_version"),
    ],
)
def test_the_check_finds(code, name):
    assert name in uses_in_sample(code)


@pytest.mark.parametrize(
    "code",
    [
        "import torch; torch.__version__; torch.Tensor.add_",
        "from torchdiet._torch_private.pytree import tensors_in",
        "import sys; sys._getframe()",
        "point._replace(x=1)",
        "class A:\n def f(self): self._values = self._count()\n def _count(self): pass",
        '"""A docstring may mention torch._C."""  # and so may a comment: torch._C',
    ],
)
def test_the_check_allows(code):
    assert not uses_in_sample(code)
