"""Thread block clusters, for a kernel with a `CLUSTER` parameter, whose grid then counts clusters along x.

Triton 3.6 has no multicast, so this is PTX over addresses in shared memory. Gluon does not tell those, but it
allocates the largest buffer first, from `shared_start` on. Every thread of a warpgroup calls these alike.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from nibtile.runtime.kernels.gluon import run_ptx, special_register

_WAIT = gl.constexpr(
    "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2; @!done bra AGAIN;}"
)
_ARRIVE = gl.constexpr(
    "@chosen mapa.shared::cluster.u32 own, $1, own; @chosen mbarrier.arrive.shared::cluster.b64 _, [own];"
)


@gluon.constexpr_function
def _first_threads(threads: int, of: int, body: str) -> str:
    """`@chosen` holds for the first few of every `of` threads, whose number among them is `own`."""
    choice = f"mov.u32 own, %tid.x; and.b32 own, own, {of - 1}; setp.lt.u32 chosen, own, {threads};"
    return "{.reg .b32 own; .reg .pred chosen;" + choice + body + "}"


@gluon.constexpr_function
def _multicast_ptx(size: int, cluster: int) -> str:
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    expect = f"@chosen mbarrier.arrive.expect_tx.shared::cta.b64 _, [$3], {size};"
    return _first_threads(1, 128, f"{expect} @chosen {copy} [$1], [$2], {size // cluster}, [$3], {2**cluster - 1};")


@gluon.jit
def init_mbarrier(address: gl.tensor, ARRIVALS: gl.constexpr) -> None:
    ptx: gl.constexpr = _first_threads(1, 128, "@chosen mbarrier.init.shared::cta.b64 [$1], $2;")
    gl.inline_asm_elementwise(ptx, "=r,r,r", [address, ARRIVALS], gl.int32, False, 1)


@gluon.jit
def cluster_arrive() -> None:
    """Every thread of the cluster does this once, and after any `init_mbarrier` of its own."""
    run_ptx("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;")


@gluon.jit
def cluster_wait() -> None:
    """Only after its own wait may a thread touch another CTA's mbarriers. Otherwise racecheck hangs."""
    run_ptx("barrier.cluster.wait.aligned;")


@gluon.jit
def cluster_release() -> None:
    """Arrive, and publish what this thread wrote to its CTA's shared memory. A full release would wait for L2."""
    run_ptx("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;")


@gluon.jit
def cluster_acquire() -> None:
    """Wait for the `cluster_release` of every thread that has not ended."""
    run_ptx("barrier.cluster.wait;")


@gluon.jit
def load_from_cta(address: gl.tensor, cta: gl.tensor) -> gl.tensor:
    """A word of another CTA's shared memory, which must not end meanwhile."""
    ptx: gl.constexpr = "{.reg .b32 at; mapa.shared::cluster.u32 at, $1, $2; ld.shared::cluster.b32 $0, [at];}"
    return gl.inline_asm_elementwise(ptx, "=r,r,r", [address, cta], gl.int32, False, 1)


@gluon.jit
def wait_for_phase(address: gl.tensor, phase: gl.tensor) -> None:
    gl.inline_asm_elementwise(_WAIT, "=r,r,r", [address, phase], gl.int32, False, 1)


@gluon.jit
def arrive_in_every_cta(address: gl.tensor, CLUSTER: gl.constexpr) -> None:
    """One arrival from each warp. No CTA may end before it has seen them all."""
    gl.inline_asm_elementwise(_first_threads(CLUSTER, 32, _ARRIVE), "=r,r", [address], gl.int32, False, 1)


@gluon.jit
def multicast(
    target: gl.tensor, source: gl.tensor, BYTES: gl.constexpr, full: gl.tensor, CLUSTER: gl.constexpr
) -> None:
    """Each CTA copies its share of the bytes to all, and arrives on its own mbarrier `full`, which expects them all."""
    start = special_register("cluster_ctarank") * (BYTES // CLUSTER)
    operands = [target + start, source.to(gl.int64) + start, full]
    gl.inline_asm_elementwise(_multicast_ptx(BYTES, CLUSTER), "=r,r,l,r", operands, gl.int32, False, 1)
