"""The facts about a GPU that tuning rules may depend on."""

import functools
import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)  # hashed at every call, and there is one for each device
class Gpu:
    """One device. `index` is -1 where kernels are interpreted or only compiled."""

    arch: str  # "sm_90", "gfx950", or "interpreter"
    num_sms: int
    shared_bytes: int  # the most that one program may use
    index: int = -1
    bandwidth: float = 2e12  # of its memory, in bytes a second
    clock: float = 1.41e9

    @functools.cached_property
    def capability(self) -> int:
        """NVIDIA's compute capability as in `sm_90`, and 0 for anything else."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90

    @property
    def has_only_mma_sync(self) -> bool:
        """Whether it has nothing faster for 16-bit operands, such as wgmma or tcgen05."""
        return self.capability // 10 in (8, 12)

    @property
    def gluon_tier(self) -> str | None:
        """The tier that its calls try before "triton"."""
        return "hopper" if self.capability == 90 else "ampere" if self.has_only_mma_sync else None

    @property
    def mma_sync_rate(self) -> int:
        """An SM's 16-bit multiply-adds a clock. GeForce cards sum in float32 at half of this, which no fact shows."""
        return 1024 if self.capability in (80, 90) else 512

    @property
    def bytes_a_clock(self) -> float:
        """An SM's share of the bandwidth."""
        return self.bandwidth / (self.clock * self.num_sms)

    @property
    def float32_dot(self) -> str:
        """The fastest `input_precision` of `tl.dot` that keeps float32's accuracy."""
        return "tf32x3" if self.capability else "ieee"


# Few SMs keep interpreted grids short, while small problems still split.
_INTERPRETER = Gpu("interpreter", num_sms=8, shared_bytes=232_448)


_SHARED_BYTES = {"sm_80": 166_912, "sm_86": 101_376, "sm_87": 166_912, "sm_89": 101_376}


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The facts for a tensor's device. Triton kernels meet CPU tensors only under Triton's interpreter.

    Under `TRITON_OVERRIDE_ARCH`, Triton takes an earlier GPU's instructions, so the facts are capped at that one's.
    """
    if device.type != "cuda":
        return _INTERPRETER
    facts = torch.cuda.get_device_properties(device)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
    shared_bytes = getattr(facts, "shared_memory_per_block_optin", facts.shared_memory_per_block)  # NVIDIA's only
    if (earlier := os.environ.get("TRITON_OVERRIDE_ARCH", "").replace("sm", "sm_")) in _SHARED_BYTES:
        arch, shared_bytes = earlier, min(shared_bytes, _SHARED_BYTES[earlier])
    bandwidth = 2e3 * facts.memory_clock_rate * facts.memory_bus_width / 8  # kilohertz, and two transfers a clock
    rates = (bandwidth, 1e3 * facts.clock_rate) if bandwidth and facts.clock_rate else ()  # a driver may report none
    return Gpu(arch, facts.multi_processor_count, shared_bytes, device.index, *rates)
