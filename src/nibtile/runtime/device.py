"""The facts about a GPU that tuning rules may depend on."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)  # hashed at every call, and there is one for each device
class Gpu:
    """One device. `index` is -1 where kernels are interpreted or only compiled."""

    arch: str  # "sm_90", "gfx950", or "interpreter"
    num_sms: int
    shared_bytes: int  # the most that one program may use
    index: int = -1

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
    def float32_dot(self) -> str:
        """The fastest `input_precision` of `tl.dot` that keeps float32's accuracy."""
        return "tf32x3" if self.capability else "ieee"


# Few SMs keep interpreted grids short, while small problems still split.
_INTERPRETER = Gpu("interpreter", num_sms=8, shared_bytes=232_448)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The facts for a tensor's device. Triton kernels meet CPU tensors only under Triton's interpreter."""
    if device.type != "cuda":
        return _INTERPRETER
    facts = torch.cuda.get_device_properties(device)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{facts.major}{facts.minor}"
    shared_bytes = getattr(facts, "shared_memory_per_block_optin", facts.shared_memory_per_block)  # NVIDIA's only
    return Gpu(arch, facts.multi_processor_count, shared_bytes, device.index)
