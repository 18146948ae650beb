"""What the package exports and what importing it loads. `make lint` checks the layers."""

import ast
import inspect
from pathlib import Path

import pytest

import torchdiet
from support import run_python
from torchdiet.compat import monai, nnunet, smp

ON_FIRST_USE = {
    (f"torchdiet.{module}", name)
    for module, names in torchdiet._ON_FIRST_USE.items()
    for name in names.split()
}


def test_importing_loads_no_heavy_dependency():
    loaded = run_python(
        "import sys; from torchdiet.compat import monai, nnunet, smp; print(*sys.modules)"
    ).split()
    heavy = {"numba", "matplotlib", "nibabel", "IPython", "triton", "papermill", "torch._dynamo"}
    heavy |= {"monai", "nnunetv2", "lightning"}
    assert not heavy & set(loaded)


def test_running_the_losses_loads_no_other_feature_and_no_private_pytorch():
    loaded = run_python("""
        import sys, torch, torchdiet
        from torchdiet.compat import monai, nnunet

        logits, labels = torch.randn(2, 3, 4, 4, 4).requires_grad_(), torch.ones(2, 1, 4, 4, 4)
        pyramid = [logits, logits[..., ::2, ::2, ::2]]
        heads = torchdiet.DiceHead(3, 2), torchdiet.DiceHead.from_conv(torch.nn.Conv3d(3, 2, 1))
        for loss in [
            torchdiet.dice_loss(logits, labels),
            torchdiet.DiceLoss(lambda_ce=1.0, backend="torch")(logits, labels),
            *(head(logits, labels) for head in heads),
            torchdiet.DeepSupervision(torchdiet.DiceLoss())(pyramid, labels),
            torchdiet.dice_sums(logits, labels).jaccard().mean(),
            torchdiet.dice_coefficient(logits[:, :1].sigmoid(), labels).mean(),
            monai.DiceCELoss(to_onehot_y=True, softmax=True)(logits, labels),
            nnunet.DC_and_CE_loss({}, {})(logits, labels),
        ]:
            loss.backward()
        torchdiet.dice_score(heads[0].predict(logits), labels, 2)
        print(*sys.modules)
    """).split()
    assert "torchdiet.dice.loss" in loaded
    others = tuple(f"torchdiet.{part}" for part in ("slabs", "leaks", "measure", "_torch_private"))
    assert [name for name in loaded if name.startswith(others)] == []


def test_every_public_name_is_documented():
    reference = (Path(__file__).parents[1] / "book" / "api.md").read_text()
    for name in torchdiet.__all__:
        assert getattr(torchdiet, name).__doc__
        assert f"torchdiet.{name}\n" in reference.replace("()", "")


def _public_functions():
    """Each exported function, and each exported class's own constructor and public methods."""
    for module in (torchdiet, monai, nnunet, smp):
        for name in module.__all__:
            exported = getattr(module, name)
            if not isinstance(exported, type):
                yield name, exported
                continue
            for member, function in inspect.getmembers(exported, inspect.isroutine):
                public = member in ("__init__", "__call__") or not member.startswith("_")
                if public and (getattr(function, "__module__", "") or "").startswith("torchdiet."):
                    yield f"{name}.{member}", function


def test_public_signatures_spell_out_their_options():
    """An editor and `help` show nothing of a `**options`."""
    # These pass the user's arguments on to the user's own network or loss.
    forwarding = {"DeepSupervision.forward", "Slabwise.forward", "Slabwise.plan"}
    forwarding |= {"Slabwise.state_dict", "Slabwise.load_state_dict"}
    open_ended = {
        name
        for name, function in _public_functions()
        if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
    }
    assert "DeepSupervision.forward" in open_ended  # so the search does find them
    assert open_ended - forwarding == set()


def _imported_from_torchdiet(statements):
    imports = [node for node in statements if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith("torchdiet.")]
    return {(node.module, alias.name) for node in ours for alias in node.names}


def test_the_lists_of_public_names_agree():
    statements = ast.parse(inspect.getsource(torchdiet)).body
    (type_checking,) = [node for node in statements if isinstance(node, ast.If)]
    assert _imported_from_torchdiet(type_checking.body) == ON_FIRST_USE
    imported = [*_imported_from_torchdiet(statements), *ON_FIRST_USE]
    public = [name for module, name in imported if module != "torchdiet.importing"]
    assert sorted(public) == sorted(torchdiet.__all__)


def test_names_are_listed_before_they_are_loaded_and_a_star_imports_them_all():
    run_python("""
        import sys, torchdiet

        assert set(dir(torchdiet)) >= {"__version__", *torchdiet.__all__}
        assert not hasattr(torchdiet, "no_such_name")
        assert "torchdiet.slabs" not in sys.modules

        names = {}
        exec("from torchdiet import *", names)
        assert names.keys() - {"__builtins__"} == set(torchdiet.__all__)
        for name in torchdiet.__all__:  # a submodule of the same name must not take its place
            assert names[name] is getattr(torchdiet, name) and names[name].__name__ == name
    """)


def test_an_unknown_name_raises_the_usual_errors():
    with pytest.raises(AttributeError, match="module 'torchdiet' has no attribute 'slabwize'"):
        torchdiet.slabwize  # noqa: B018
    with pytest.raises(ImportError, match="cannot import name 'slabwize'"):
        from torchdiet import slabwize  # noqa: F401


def test_a_feature_can_be_first_used_inside_a_compiled_function():
    run_python("""
        import sys, torch, torchdiet

        @torch.compile(backend="eager", fullgraph=True)
        def look_up(x):
            from torchdiet import slabwise

            return x + 1, slabwise, torchdiet.find_leaks

        @torch.compile(backend="eager")
        def write(x):
            editor = torchdiet.edit(x)
            editor[0] = 2.0
            return editor.tensor() * 3

        assert not {"torchdiet.editing", "torchdiet.slabs", "torchdiet.leaks"} & set(sys.modules)
        x = torch.ones(2, requires_grad=True)
        written = write(x)
        written.sum().backward()
        assert (written.tolist(), x.grad.tolist()) == ([6, 3], [0, 3])

        _, slabwise, find_leaks = look_up(x)
        assert (slabwise, find_leaks) == (torchdiet.slabwise, torchdiet.find_leaks)
        conv, volume = torch.nn.Conv3d(1, 2, 3), torch.randn(1, 1, 8, 4, 4)
        torch.testing.assert_close(slabwise(conv)(volume), conv(volume))
    """)


def test_a_first_use_inside_track_memory_measures_the_same_as_a_later_one():
    run_python("""
        import sys, torch, torchdiet

        conv, volume = torch.nn.Conv3d(1, 2, 3), torch.randn(1, 1, 8, 4, 4)

        def measure():
            with torchdiet.track_memory("cpu") as run:
                for name in torchdiet.__all__:
                    getattr(torchdiet, name)
                editor = torchdiet.edit(torchdiet.slabwise(conv)(volume))
                editor[0, 0, 0, 0, 0] = 1.0
                torch.autograd.grad(editor.tensor().sum(), conv.weight)
                del editor
            return run.added_bytes, run.retained_bytes

        assert "torchdiet.slabs" not in sys.modules
        first, second = measure(), measure()
        assert first == second and first[0] > 0, (first, second)
    """)


def test_threads_can_first_use_every_name_at_once():
    run_python("""
        import threading, torch, torchdiet
        from concurrent.futures import ThreadPoolExecutor

        names = 2 * torchdiet.__all__
        start = threading.Barrier(len(names))

        def look_up(name):
            start.wait()
            return getattr(torchdiet, name)

        conv, volume = torch.nn.Conv3d(1, 2, 3), torch.randn(1, 1, 8, 4, 4)
        with ThreadPoolExecutor(len(names)) as threads:
            found = list(threads.map(look_up, names))
            output = threads.submit(lambda: torchdiet.slabwise(conv)(volume)).result()
        assert found == [getattr(torchdiet, name) for name in names]
        torch.testing.assert_close(output, conv(volume))
    """)
