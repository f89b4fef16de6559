"""Runs Gluon kernels on Triton's interpreter, which has no Gluon.

Layouts and thread barriers are ignored, so it finds no race within a warpgroup. It does keep what is asynchronous:
shared memory holds NaN until a copy has been waited for, and a product reads shared memory only when it is waited for.
Each partition of a specialised kernel runs on until an mbarrier stops it.
"""

import importlib
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

PATIENCE = 60  # seconds that a partition waits for another


def _plain(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else getattr(value, "value", value)


class Shared:
    def __init__(self, dtype, values):
        self.dtype, self.values, self.shape = dtype, values, values.shape

    def index(self, index):
        assert 0 <= _plain(index) < len(self.values)
        return Shared(self.dtype, self.values[_plain(index)])

    def slice(self, start, length):
        return Shared(self.dtype, self.values[_plain(start) : _plain(start) + _plain(length)])

    def permute(self, order):
        return Shared(self.dtype, self.values.transpose(order))

    def load(self, layout=None):
        return tl.tensor(TensorHandle(self.values.copy(), tl.float32), tl.block_type(tl.float32, [*self.shape])).to(
            self.dtype
        )

    def store(self, tensor):
        assert (tensor.dtype, tensor.handle.data.shape) == (self.dtype, self.shape)
        self.values[...] = tensor.to(tl.float32).handle.data


def _allocate(dtype, shape, layout):
    return Shared(dtype, np.full([_plain(each) for each in shape], np.nan, np.float32))


class InFlight(threading.local):
    """What one partition has issued."""

    def __init__(self):
        self.copies, self.groups, self.products = [], [], []


_own, _turn, _mbarriers = InFlight(), threading.Condition(), {}


def _cp_async(target, addresses, mask):
    _own.copies.append((target, tl.load(addresses, mask, 0.0)))
    target.values[...] = np.nan


def _land(copies):
    while copies:
        Shared.store(*copies.pop(0))


def _commit_group():
    _own.groups.append(_own.copies)
    _own.copies = []


def _wait_group(pending):
    while len(_own.groups) > _plain(pending):
        _land(_own.groups.pop(0))


def _init(memory, count):
    _mbarriers[memory.values.ctypes.data] = types.SimpleNamespace(count=_plain(count), arrivals=0, copies=[])


def _arrive(memory, pred=True):
    assert _plain(pred)
    _mbarriers[memory.values.ctypes.data].arrivals += 1


def _arrive_after_copies(memory, increment_count):
    """Every thread of the warpgroup does."""
    assert not increment_count
    mbarrier = _mbarriers[memory.values.ctypes.data]
    mbarrier.arrivals += 128
    mbarrier.copies, _own.copies = mbarrier.copies + _own.copies, []


def _wait(memory, phase, pred=True):
    assert _plain(pred)
    mbarrier = _mbarriers[memory.values.ctypes.data]
    _turn.notify_all()
    assert _turn.wait_for(lambda: mbarrier.arrivals // mbarrier.count % 2 != _plain(phase), PATIENCE), (
        "the kernel hangs"
    )
    _land(mbarrier.copies)


def _load_acquiring(counters):
    """The kernel that raises them has ended, so a wait for the first would never end."""
    counts = tl.load(counters)
    assert counts.handle.data[0], "the kernel hangs"
    return counts


def _specialize(partitions, warps, registers):
    def run(function, arguments):
        with _turn:
            function(*arguments)
            _turn.notify_all()

    with ThreadPoolExecutor(len(partitions)) as pool:
        for each in [pool.submit(run, *partition) for partition in partitions][::-1]:
            each.result()


class Product:
    """`result` exists once it has been waited for."""

    def __init__(self, left, right, acc):
        self.operands = left, right, acc

    def finish(self):
        left, right, acc = (each.load() if isinstance(each, Shared) else each for each in self.operands)
        self.result = tl.dot(left, right, acc.result if isinstance(acc, Product) else acc)


def _mma(left, right, acc, use_acc=True, is_async=False):
    _own.products.append(product := Product(left, right, acc if use_acc else None))
    return product if is_async else _mma_wait(0, [product])


def _mma_wait(pending, deps):
    while len(_own.products) > _plain(pending):
        _own.products.pop(0).finish()
    results = [each.result if isinstance(each, Product) else each for each in deps]
    return results if len(deps) > 1 else results[0]


def _jit(function=None, **options):
    if function is None:
        return _jit
    function.__globals__["tl"] = tl  # the interpreter looks for it there
    interpreted = triton.jit(function)
    interpreted.rewrite().__annotations__ = function.__annotations__  # its copy has them as text, and knows no `gl.`
    return interpreted


def _nothing(*args, **kwargs):
    return None


def _module(others=None, **names):
    module = types.ModuleType("modelled")
    vars(module).update(names, __path__=[])
    if others:
        module.__getattr__ = others
    return module


def import_modelled(package):
    """Import a package of Gluon kernels so that they are interpreted."""
    language = _module(
        lambda name: _nothing if name.endswith("Layout") else getattr(tl, name),
        allocate_shared_memory=_allocate,
        arange=lambda start, end, layout: tl.arange(start, end),
        convert_layout=lambda value, layout, trivial=False: value,
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        num_warps=lambda: 4,
        shared_memory_descriptor=Shared,
        to_tensor=lambda value: tl.cast(_plain(value), tl.int32),
        warp_specialize=_specialize,
        zeros=lambda shape, dtype, layout: tl.zeros(shape, dtype),
    )
    gluon = _module(jit=_jit, constexpr_function=lambda function: _nothing, language=language)
    hopper = _module(
        async_copy=_module(commit_group=_commit_group, mbarrier_arrive=_arrive_after_copies, wait_group=_wait_group),
        fence_async_shared=_nothing,
        mbarrier=_module(MBarrierLayout=_nothing, arrive=_arrive, init=_init, wait=_wait),
        warpgroup_mma=_mma,
        warpgroup_mma_wait=_mma_wait,
    )
    ampere = _module(mma_v2=lambda left, right, acc: (tl.dot(left, right) + acc).to(acc.dtype))
    helpers = _module(barrier=_nothing, cp_async=_cp_async, opaque_zero=lambda: 0, load_acquiring=_load_acquiring)
    helpers.prefetch = lambda addresses, mask, vector: tl.load(addresses, mask)
    helpers.in_pairs = helpers.pinned = lambda values, may_move=True: values
    helpers.thread_numbers = helpers.run_ptx = helpers.IN_ORDER = _nothing
    helpers.sm_id = lambda: tl.program_id(0) % 2
    stand_ins = {
        "triton.experimental": _module(gluon=gluon),
        "triton.experimental.gluon": gluon,
        "triton.experimental.gluon.language.nvidia.ampere": ampere,
        "triton.experimental.gluon.language.nvidia.hopper": hopper,
        "nibtile.runtime.kernels.gluon": helpers,
    }
    shared = [f"nibtile.runtime.kernels.{name}" for name in ("pipeline", "semaphores")]  # others need the real ones
    tl.block_type.layout = None
    tl.condition.__bool__ = lambda self: bool(self.condition)
    with mock.patch.dict(sys.modules, stand_ins):
        for name in shared:
            sys.modules.pop(name, None)
        importlib.import_module(package)
        imported = {name: module for name, module in sys.modules.items() if name not in (*stand_ins, *shared)}
    sys.modules.update(imported)
