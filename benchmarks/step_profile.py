"""Where one decode step's time goes, at batch 1.

Under PDL a kernel starts long before it can work, so a profiler's durations overlap. Here each kernel's first thread
notes when its wait ends, which is when the kernel in front of it has ended. Those times add up to the step.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
import triton.language.extra.cuda

_SLOTS = 2**20  # of 32 ns, the clock's tick
_times = torch.zeros(_SLOTS, dtype=torch.int64, device="cuda")
_WAIT = tl.constexpr(f"""{{
    .reg .b32 a, b; .reg .b64 now, place; .reg .pred first;
    griddepcontrol.wait;
    mov.u32 a, %tid.x; mov.u32 b, %ctaid.x; or.b32 a, a, b; mov.u32 b, %ctaid.y; or.b32 a, a, b;
    setp.eq.u32 first, a, 0; mov.u64 now, %globaltimer; shr.u64 place, now, 5; and.b64 place, place, {_SLOTS - 1};
    shl.b64 place, place, 3; add.u64 place, place, {_times.data_ptr()}; @first st.global.b64 [place], now;
}}""")


@triton.jit
def _noted_wait() -> None:
    tl.inline_asm_elementwise(_WAIT, "=r", [], tl.int32, is_pure=False, pack=1)


def main() -> None:
    vars(sys.modules["triton.language.extra.cuda"])["gdc_wait"] = _noted_wait  # before any kernel imports it
    from benchmarks import generate, random_models
    from nibtile import hf
    from nibtile.hf.generation.gpu.graphs import Session
    from nibtile.runtime.dry_run import instead_of_launching

    parser = argparse.ArgumentParser(description="Profile a step of plain generate. It needs sm_90 or later.")
    parser.add_argument("model", choices=["llama", "gpt-oss", "qwen"], help="MLA's kernels wait more than once")
    parser.add_argument("--layers", type=int, default=8)
    options = parser.parse_args()
    shape, format, _ = generate.MODELS[options.model]
    model = random_models.on_a_gpu(random_models.config_of(shape, options.layers))
    random_models.quantize(model, format)
    hf.accelerate(model)
    steps, launcher = [], Session.launcher

    def noted(session: Session, step: Any) -> Any:
        steps.append((step, launcher(session, step)))
        return steps[-1][1]

    Session.launcher = noted  # type: ignore[assignment]
    model.generate(generate.prompts(1, 640), max_new_tokens=2, eos_token_id=None)
    (step, replay), names, micros = steps[-1], list[str](), defaultdict(list)
    with (
        torch.no_grad(),
        instead_of_launching(lambda call: names.append(f"{call.kernel.__name__}, {call.grid[0]} CTAs")),
    ):
        step.launch()
    for _ in range(20):
        replay()
        _times.zero_()
        replay()
        times = _times[_times > 0].sort().values.tolist()
        for (before, name), (start, end) in zip(pairwise(["", *names[:-1]]), pairwise(times), strict=True):
            micros[before, name].append((end - start) / 1000)
    for (_, name), found in micros.items():
        print(f"{statistics.median(found):6.1f} us, {len(found) // 20:2} times: {name}")


if __name__ == "__main__":
    main()
