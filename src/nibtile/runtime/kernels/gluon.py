"""What Gluon kernels share: names that differ between Triton releases, and a bundle of compile-time values."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

# The newer name comes first: the older may remain, and raise.
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


class Constants:
    """Values by name, which a kernel and its helpers pass around as one `constexpr`."""

    def __init__(self, **values: object) -> None:
        vars(self).update({name: gl.constexpr(value) for name, value in values.items()})

    def __repr__(self) -> str:
        """Triton keys its caches on this."""
        return "_".join(f"{name}_{each.value}" for name, each in vars(self).items())

    def mangle(self) -> str:
        return repr(self)
