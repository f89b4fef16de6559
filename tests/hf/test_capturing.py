"""`generate`'s CUDA graphs beside whatever else a process does. As a program, this runs both kinds of step."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.generation import check, made
from tests.support.helpers import run_python
from tests.support.models import tokens

pytest.importorskip("triton")
from nibtile.hf.generation.entry import generate_and_tell
from nibtile.hf.generation.gpu.capturing import capture

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)


def test_another_threads_draws_neither_fail_nor_repeat():
    count, is_done = torch.zeros(1, device=DEVICE), threading.Event()

    def draw():
        drawn = []
        while not is_done.is_set():
            drawn.append(torch.rand(1, device=DEVICE))
        return torch.cat(drawn)

    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(draw)
        try:
            for _ in range(100):
                capture(lambda: count.add_(1), None, DEVICE, uses_cublas=False).replay()
        finally:
            is_done.set()
    torch.manual_seed(0)
    assert torch.equal(found.result(), torch.cat([torch.rand(1, device=DEVICE) for _ in found.result()]))
    assert count.item() == 100


@pytest.mark.parametrize("has_bias", [False, True])
def test_cublass_workspace_outlives_the_graph_that_first_used_it(has_bias):
    """So long a K is split, and its partial sums go to the workspace."""
    a, b = torch.randint(-1, 2, (2, 32, 2**16), device=DEVICE).half()
    out, bias = torch.zeros(32, 32, dtype=torch.half, device=DEVICE), a[0, :32].clone() if has_bias else None

    def multiply():
        out.copy_(torch.nn.functional.linear(a, b, bias))

    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does around its own captures
    first, second = (capture(multiply, None, DEVICE, uses_cublas=True) for _ in range(2))
    torch._C._cuda_clearCublasWorkspaces()
    del first
    torch.cuda.empty_cache()
    others = [torch.ones(size, dtype=torch.uint8, device=DEVICE) for size in 4 * [2**20, 2**25]]
    second.replay()
    assert torch.equal(out.double(), a.double() @ b.double().T + (bias if has_bias else 0))
    assert all(each.eq(1).all() for each in others)


@pytest.mark.parametrize("fails", [False, True])
def test_a_pool_goes_with_its_last_graph(fails):
    def launch():
        torch.ones(2**24, device=DEVICE)

    def fail():
        launch()
        torch.cuda.current_stream().synchronize()

    def is_held():
        torch.cuda.empty_cache()
        return any(each["segment_pool_id"] == pool for each in torch.cuda.memory_snapshot())

    first = capture(launch, None, DEVICE, uses_cublas=False)
    second = capture(launch, pool := first.pool, DEVICE, uses_cublas=False)
    if fails:
        with pytest.raises(torch.AcceleratorError, match="EndCapture"):
            capture(fail, pool, DEVICE, uses_cublas=False)
    del first
    assert is_held()
    second.replay()
    del second
    gc.collect()
    assert not is_held()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allocator", "own_forward"),
    [("backend:cudaMallocAsync", "eager"), ("expandable_segments:True", "in a CUDA graph")],
)
def test_other_allocators(allocator, own_forward):
    printed = run_python("-m", "tests.hf.test_capturing", PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert printed.splitlines() == 2 * ["in a CUDA graph", own_forward]


if __name__ == "__main__":
    for model in 2 * [made(kind, device="cuda") for kind in ("llama", "gemma2")]:
        check(model)
        gc.collect()
        print(generate_and_tell(model, tokens(2, 5, device="cuda"), max_new_tokens=20, eos_token_id=None)[1])
