"""If one of these fails after an upgrade, PyTorch has moved the private API in the test's name."""

import contextlib
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import torchdiet
from torchdiet._torch_private.autograd_functions import (
    SEES_ALIASES,
    current_backward_id,
    inside_a_function,
    intercepting_functions,
    saved_tensor_hooks,
)
from torchdiet._torch_private.autograd_graph import (
    ADD_NODE,
    SavedTensor,
    autograd_links,
    current_backward_node,
    is_node_type,
    nodes_made,
    saved_objects,
    sequence_number,
)
from torchdiet._torch_private.copy_on_write import lazy_clone
from torchdiet._torch_private.devices import has_onednn_convolution
from torchdiet._torch_private.dispatch import (
    WRAPS_NEW_STORAGE,
    TorchDispatchMode,
    operator_name,
    written_tensors,
)
from torchdiet._torch_private.exporting import is_exporting, is_fx_symbolic_tracing
from torchdiet._torch_private.fake_tensors import NEEDS_VALUES, FakeTensorMode
from torchdiet._torch_private.module_calls import MODULE_CALL, printed_name
from torchdiet._torch_private.module_tables import ATTRIBUTE_TABLES, BUFFER_TABLE, HOOK_TABLES
from torchdiet._torch_private.profiler import BACKWARD_SCOPE, profiler_is_running, profiling
from torchdiet._torch_private.storages import address_of, element_bytes, storages_of
from torchdiet._torch_private.subclasses import NO_TORCH_FUNCTION, become, hollow_tensor
from torchdiet._torch_private.transforms import inside_torch_func
from torchdiet.measure.operators import count_operators


def test_profiler_event_tree():
    with profiling() as recorded:
        assert profiler_is_running()
        torch.ones(1000)
    events = [event for event in recorded if event.nbytes]
    assert [event.nbytes for event in events] == [4000, -4000]
    assert events[0].scopes[0] == "aten::ones"
    assert not profiler_is_running()


def test_the_profilers_name_for_a_backward_node():
    with profiling() as events:
        torch.ones((), requires_grad=True).exp().backward()
    assert (f"{BACKWARD_SCOPE}ExpBackward0",) in [event.scopes for event in events]


def test_the_profiler_logs_nothing_and_leaves_the_environment_as_it_was():
    # The profiler reads the variable once, so the first use in a process is the one that matters.
    code = """
import os, torchdiet
os.environ.pop("KINETO_LOG_LEVEL", None)
for _ in range(2):
    with torchdiet.track_memory("cpu"), torchdiet.track_memory("cpu"):
        pass
    assert "KINETO_LOG_LEVEL" not in os.environ
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_log_level_that_the_user_set_stays(monkeypatch):
    monkeypatch.setenv("KINETO_LOG_LEVEL", "7")
    with profiling():
        assert os.environ["KINETO_LOG_LEVEL"] == "7"
    assert os.environ["KINETO_LOG_LEVEL"] == "7"


def test_cpp_log_level(capfd):
    older = [torch.ones(1) for _ in range(1001)]  # it warns of one in a thousand
    with torchdiet.track_memory("cpu"):
        older.clear()
    assert not capfd.readouterr().err


def test_raw_saved_tensors():
    result = torch.ones(3, requires_grad=True).exp()
    saved = saved_objects(result.grad_fn, with_hooks=False)
    assert [tensor.data_ptr() for tensor in saved] == [result.data_ptr()]
    result.sum().backward()
    assert saved_objects(result.grad_fn) == [None, None]


def test_lazy_clone():
    x = torch.zeros(2**20)
    with torchdiet.track_memory("cpu") as run:
        clone = lazy_clone(x)
    assert address_of(clone.untyped_storage()) == address_of(x.untyped_storage())
    clone += 1
    assert run.added_bytes == 0
    assert not x.any()


def test_current_autograd_node():
    names, result = [], torch.ones((), requires_grad=True).exp()
    result.register_hook(lambda _: names.append(current_backward_node().name()))
    result.backward()
    assert names == ["ExpBackward0"]


def test_operator_schema():
    a, b, out = torch.ones(3, 1)
    assert written_tensors(torch.ops.aten.add.out, (a, b), {"out": out})[0] is out
    assert written_tensors(torch.ops.aten.add.Tensor, (a, b), {}) == []


def test_operator_attributes():
    view, random = torch.ops.aten.alias.default, torch.ops.aten.rand.generator
    assert (view.is_view, random.is_view) == (True, False)
    assert (random.namespace, operator_name(random)) == ("aten", "rand")
    assert torch.Tag.nondeterministic_seeded in random.tags


def test_fake_tensor_exceptions():
    with FakeTensorMode():
        for needs_values in (torch.Tensor.item, torch.nonzero):
            with pytest.raises(NEEDS_VALUES):
                needs_values(torch.rand(1))


LAYOUTS = {
    "strided": (lambda x: x[1:], [64]),
    "coo": (torch.Tensor.to_sparse, [64, 16]),
    "uncoalesced": (lambda _: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0]), [16, 8]),
    "csr": (lambda x: x.to_sparse_csr().clone(), [40, 32, 16]),
    "csc": (lambda x: x.to_sparse_csc().clone(), [40, 32, 16]),
    "bsr": (lambda x: x.to_sparse_bsr((2, 2)).clone(), [24, 16, 32]),
    "bsc": (lambda x: x.to_sparse_bsc((2, 2)).clone(), [24, 16, 32]),
    "mkldnn": (torch.Tensor.to_mkldnn, []),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_storages_of_each_layout(layout):
    if layout == "mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("no oneDNN")
    convert, sizes = LAYOUTS[layout]
    tensor = convert(torch.eye(4)).requires_grad_()
    before, found = nodes_made(), []
    assert count_operators(lambda: found.extend(storages_of(tensor))) == 0
    assert [storage.nbytes() for storage in found] == sizes
    assert found == storages_of(tensor)
    assert nodes_made() == before


@pytest.mark.filterwarnings("error")
def test_the_storage_of_a_fake_tensor_is_on_the_meta_device():
    with FakeTensorMode():
        dense, embedding = torch.ones(3), torch.nn.Embedding(4, 2, sparse=True)
        embedding(torch.zeros(1, dtype=torch.long)).sum().backward()
    assert [(s.device.type, s.nbytes()) for s in storages_of(dense)] == [("meta", 12)]
    assert [s.device.type for s in storages_of(embedding.weight.grad)] == ["meta", "meta"]


def test_sequence_numbers():
    result = torch.ones(1, requires_grad=True).exp()
    assert sequence_number(result.grad_fn) == nodes_made() - 1


def test_the_name_of_an_additions_node():
    x = torch.ones(1, requires_grad=True)
    assert type((x + x).grad_fn).__name__.startswith(ADD_NODE)


def test_the_operators_that_wrap_a_new_storage():
    names, storage = set(), torch.UntypedStorage(4)

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(operator_name(op))
            return op(*args, **(kwargs or {}))

    with Names():
        torch.tensor([1.0]).set_(storage)
    assert names == set(WRAPS_NEW_STORAGE)


def test_a_modules_tables():
    module = torch.nn.BatchNorm1d(1)
    module.child = torch.nn.ReLU()
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(module, f"register_{kind}_hook")(print)
    assert all(vars(module)[name] for name in (*ATTRIBUTE_TABLES, *HOOK_TABLES))
    assert vars(module)[BUFFER_TABLE]["running_mean"] is module.running_mean


def test_exporting_and_symbolic_tracing_are_told_from_compiling():
    class Flags(torch.nn.Module):
        def forward(self, x):
            return x + int(is_exporting()) + 2 * int(is_fx_symbolic_tracing())

    x = torch.zeros(1)
    assert Flags()(x) == torch.compile(Flags(), backend="eager")(x) == 0
    assert torch.export.export(Flags(), (x,)).module()(x) == 1
    assert torch.fx.symbolic_trace(Flags())(x) == 2


def test_node_types():
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    x = torch.ones(3, requires_grad=True)
    edited = x.clone()
    edited[0] = 2
    assert all(is_node_type(type(t.grad_fn)) for t in (x.exp(), Copy.apply(x), edited))
    assert not is_node_type(torch.Tensor)


def test_saved_tensor_hooks():
    with torch.autograd.graph.saved_tensors_hooks(lambda _: "packed", print):
        result = torch.ones(3, requires_grad=True).exp()
    assert saved_objects(result.grad_fn) == ["packed", print]
    assert isinstance(result.grad_fn._raw_saved_result, SavedTensor)


def test_the_base_of_a_view():
    base = torch.ones(3, requires_grad=True).exp()
    with torch.no_grad():
        view = base[:1]
    assert autograd_links(view) == ([base.grad_fn], None)
    assert element_bytes(view) == 4


def test_storages_are_found_without_running_a_subclass():
    def refuse(*_, **__):
        raise AssertionError("a method of the subclass ran")

    class Guarded(torch.Tensor):
        __torch_function__, untyped_storage, layout = classmethod(refuse), refuse, property(refuse)

    class Wrapper(Guarded):
        __torch_dispatch__ = classmethod(refuse)

    x = torch.ones(3)
    wrapper = hollow_tensor(Wrapper, x, x.device)
    with_data = [torch.Tensor._make_subclass(kind, x) for kind in (Guarded, Wrapper)]
    for tensor in (torch.nn.Parameter(x), *with_data):
        assert storages_of(tensor) == [x.untyped_storage()]
    assert len(storages_of(torch.Tensor._make_subclass(Wrapper, x.to_sparse()))) == 2
    assert storages_of(wrapper) == []
    assert [storage.nbytes() for storage in storages_of(wrapper, placeholders=True)] == [12]


def test_swapping_a_tensors_implementation():
    class Hollow(torch.Tensor):
        __torch_function__ = NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    value = torch.ones(3, requires_grad=True)
    hollow = hollow_tensor(Hollow, value, value.device)
    become(hollow, value)
    assert type(hollow) is torch.Tensor
    assert torch.autograd.grad(hollow.sum(), value)[0].tolist() == [1, 1, 1]


def test_the_classes_behind_autograd_functions():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x * inside_a_function())

    alias, interceptor = Double.apply, mock.Mock()
    with intercepting_functions(interceptor):
        assert Double.apply(torch.ones(())) is interceptor.return_value
        assert (alias(torch.ones(())) is interceptor.return_value) == SEES_ALIASES
    assert Double.apply(torch.ones(())) == 2
    assert not inside_a_function()


@pytest.mark.parametrize("fails", [False, True])
def test_intercepting_leaves_the_classes_as_they_were(fails):
    def members():
        return [dict(vars(kind)) for kind in torch.autograd.Function.__mro__]

    before = members()
    with contextlib.suppress(KeyError), intercepting_functions(print):
        assert members() != before
        if fails:
            raise KeyError
    assert members() == before


def test_how_a_module_is_called_and_named():
    assert MODULE_CALL is torch.nn.Module.__call__.__code__
    assert MODULE_CALL.co_varnames[0] == "self"
    assert printed_name(torch.nn.ReLU()) == "ReLU"


def test_graph_task_ids():
    x, seen = torch.ones((), requires_grad=True), set()
    x.register_hook(lambda _: seen.add(current_backward_id()))
    for _ in range(2):
        x.exp().backward()
    assert len(seen) == 2


def test_the_top_saved_tensor_hooks():
    assert saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(str, print):
        assert saved_tensor_hooks() == (str, print)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("enabled", [True, False])
def test_onednn_support(dtype, enabled, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
    x = torch.ones(2, 4, 6, 6, 6, dtype=dtype)  # PyTorch may skip oneDNN for a batch of one
    with profiling() as events:
        torch.conv3d(x, torch.ones(4, 4, 3, 3, 3, dtype=dtype))
    used = any("aten::mkldnn_convolution" in event.scopes for event in events)
    assert has_onednn_convolution(dtype) == used


def test_the_stack_of_torch_func():
    seen = []

    def note(x):
        seen.append(inside_torch_func())
        return x.sum()

    torch.func.vmap(note)(torch.ones(2))
    torch.func.grad(note)(torch.ones(2))
    assert seen == [True, True]
    assert not inside_torch_func()
