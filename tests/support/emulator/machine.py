"""Runs a grid, one CTA after the other, under the schedule that best shows a missing wait or barrier.

A warp runs alone until it meets a barrier. Shared memory starts as NaN, and a `cp.async` fills its target with NaN at
once and with its data only when it is waited for. An access outside the arguments' memory, or one that is not aligned,
raises. Lanes that branch apart run by the lowest address first, and meet at each instruction that needs them all.
"""

import ctypes
import itertools
from collections import defaultdict

import numpy as np

from tests.support.emulator.arithmetic import U64, bits_of, function_of, mma, read, write
from tests.support.emulator.parsing import Address

_LANES = np.arange(32)
_WHOLE_WARP = {"mma", "ldmatrix", "movmatrix", "shfl", "vote", "redux", "bar", "barrier"}
_IGNORED = {"prefetch", "pmevent", "fence", "membar", "nanosleep", "griddepcontrol"}


class _Registers(dict):
    def __missing__(self, name):
        if isinstance(name, int):
            return self.setdefault(name, np.full(32, name, U64))
        return self[name[1:]] ^ U64(1) if name[0] == "!" else np.full(32, 0x7FFF_7FFF, U64)  # it was never written


class _Warp:
    def __init__(self, program, memory, shared, registers):
        self.program, self.memory, self.shared, self.registers = program, memory, shared, _Registers(registers)
        self.copies = [[]]

    def set(self, name, bits, mask):
        self.registers[name] = bits if mask is None else np.where(mask, bits, self.registers[name])

    def stacked(self, names):
        return np.array([self.registers[each] for each in (names if type(names) is tuple else [names])])

    def set_all(self, names, values, mask):
        for name, bits in zip(names if type(names) is tuple else [names], values, strict=True):
            self.set(name, bits, mask)

    def locate(self, address: Address, space, size, lanes):
        """The bytes of some memory, and the indices of each lane's among them."""
        at = (self.registers[address.base][lanes] + U64(address.offset % 2**64)).view(np.int64)
        assert not (at % size).any(), f"an access of {size} bytes is not aligned"
        if space == "shared":
            at, data = at & 2**32 - 1, self.shared
        else:
            start, data = next(each for each in reversed(self.memory) if each[0] <= at[0])
            at = at - start
        assert 0 <= at.min() <= at.max() <= len(data) - size, f"an access to {space} memory is out of bounds"
        return data, at[:, None] + np.arange(size)

    def access(self, parts, operands, mask):
        name, kind, lanes = parts[0], parts[-1], _LANES if mask is None else _LANES[mask]
        if "param" in parts:
            return self.set(operands[0], write(read(self.registers[operands[1].base], kind), "b64"), mask)
        address, names = operands[:2] if name == "st" else operands[1::-1]
        count, size = len(names) if type(names) is tuple else 1, bits_of(kind) // 8
        space = "shared" if any(each.startswith("shared") for each in parts) else "global"
        data, indices = self.locate(address, space, count * size, lanes)
        values = np.zeros((count, 32), U64)
        if name == "st":
            data[indices] = self.stacked(names).T[lanes].astype(f"u{size}", order="C").view(np.uint8)
            return None
        if name == "ld":
            values[:, lanes] = data[indices].view(f"{'i' if kind[0] == 's' else 'u'}{size}").T
        else:
            for lane, place in zip(lanes, indices, strict=True):
                values[0, lane] = data[place].view(f"u{size}")[0]
                given = self.registers[operands[2]]
                result = given if "exch" in parts else function_of(("add", kind))(values[0], given)
                data[place] = result[lane : lane + 1].astype(f"u{size}").view(np.uint8)
        return self.set_all(names, values, mask)

    def copy(self, parts, operands, mask):
        if parts[2] == "commit_group":
            self.copies.append([])
        elif parts[2] == "wait_group":
            while len(self.copies) > operands[0] + 1:
                for indices, values in self.copies.pop(0):
                    self.shared[indices] = values
        else:
            target, source, size, last = (*operands, operands[2])[:4]
            lanes = _LANES if mask is None else _LANES[mask]
            is_size = isinstance(last, int) or last.startswith("%r")  # or else the predicate that ignores the source
            exists = (self.registers[last][lanes] != 0) == is_size
            indices, values = self.locate(target, "shared", size, lanes)[1], np.zeros((len(lanes), size), np.uint8)
            if exists.any():
                data, places = self.locate(source, "global", size, lanes[exists])
                values[exists] = data[places]
            self.shared[indices] = 0xFF
            self.copies[-1].append((indices, values))

    def across_lanes(self, parts, operands, mask):
        name, results = parts[0], operands[0]
        if name == "mma":
            values = mma(*map(self.stacked, operands[1:]), parts[-2])
        elif name in ("ldmatrix", "movmatrix"):
            if name == "ldmatrix":
                data, indices = self.locate(operands[1], "shared", 16, _LANES[: 8 * len(results)])
                squares = data[indices].view(np.uint16).reshape(-1, 8, 8)
            else:
                squares = self.registers[operands[1]].astype(np.uint32).view(np.uint16).reshape(1, 8, 8)
            squares = squares.transpose(0, 2, 1).copy() if "trans" in parts else squares
            values = squares.view(np.uint32).reshape(-1, 32).astype(U64)
        elif name == "shfl":
            given, by, limits = (self.registers[each] for each in operands[1:4])
            by, fixed = by.astype(np.int64) & 31, int(limits[0]) >> 8 & 31
            lanes = {"idx": _LANES & fixed | by & ~fixed, "bfly": _LANES ^ by, "up": _LANES - by}[parts[2]]
            values = [given[np.where(lanes < 0, _LANES, lanes)]]
        elif name == "vote":
            assert parts[2] == "ballot", parts
            values = [np.full(32, (self.registers[operands[1]] << _LANES.astype(U64)).sum())]
        else:
            reduce = {"min": np.min, "max": np.max, "add": np.sum}[parts[2]]
            values = [write(np.full(32, reduce(read(self.registers[operands[1]], parts[-1]))), parts[-1])]
        self.set_all(results, values, mask)

    def compute(self, parts, operands, mask, functions={}):  # noqa: B006
        result, *sources = operands
        if parts[0] == "mov" and tuple in (type(result), type(sources[0])):
            count = len(result if type(result) is tuple else sources[0])
            width = bits_of(parts[-1]) // count
            shifts = np.arange(count, dtype=U64)[:, None] * U64(width)
            if type(result) is tuple:
                return self.set_all(result, read(self.registers[sources[0]] >> shifts, f"b{width}"), mask)
            return self.set(result, (read(self.stacked(sources[0]), f"b{width}") << shifts).sum(0), mask)
        function = functions.get(parts) or functions.setdefault(parts, function_of(parts))
        return self.set(result, function(*[self.registers[each] for each in sources]), mask)

    def run(self):
        """At each barrier it yields the number, the count of threads and its vote, and takes back all warps' vote."""
        units = {"cp": self.copy, **dict.fromkeys(["ld", "st", "atom"], self.access)}
        units |= dict.fromkeys(_WHOLE_WARP, self.across_lanes)
        instructions, at, active, parked = self.program.instructions, 0, None, {}  # None is all lanes

        while True:
            if parked:
                parked[at] = parked.get(at, False) | active
                free = [each for each in parked if instructions[each].parts[0] not in _WHOLE_WARP]
                assert free or len(parked) == 1, "lanes wait for each other at different instructions"
                active = parked.pop(at := min(free or parked))
                active = None if active.all() else active
            guard, parts, operands = instructions[at]
            name, mask, at = parts[0], active, at + 1
            if guard is not None:
                mask = (self.registers[guard] != 0) & (True if active is None else active)
                if not mask.any():
                    continue
            if name == "ret":
                assert mask is None or mask.all(), "only a whole warp may end"
                return
            if name == "bra":
                staying = mask is not None and ~mask & (True if active is None else active)
                if np.any(staying):
                    parked[at], active = parked.get(at, False) | staying, mask
                at = self.program.labels[operands[0]]
            elif parts[:2] == ("bar", "red"):
                vote = yield operands[1], None, self.registers[operands[2]].all()
                self.set(operands[0], np.full(32, vote, U64), None)
            elif name in ("bar", "barrier"):
                if parts[1] != "warp":
                    yield int(self.registers[operands[0]][0]), (*operands, None)[1], True
            elif name not in _IGNORED:
                units.get(name, self.compute)(parts, operands, mask)


def _run_cta(warps):
    ready, waiting = [(each, None) for each in warps], defaultdict(list)
    while ready:
        warp, vote = ready.pop()
        try:
            number, threads, vote = warp.send(vote)
        except StopIteration:
            continue
        waiting[number].append((warp, vote))
        if len(waiting[number]) == (threads // 32 if threads else len(warps)):
            arrived = waiting.pop(number)
            ready += [(each, all(vote for _, vote in arrived)) for each, _ in arrived]
    assert not waiting, "warps wait at a barrier that the others never reach"


def run_grid(program, grid, warps, shared_bytes, arguments, storages, backwards=False):
    """`arguments` are each parameter's bits, and `storages` the addresses and sizes that the kernel may touch."""
    memory = [(at, np.frombuffer((ctypes.c_uint8 * size).from_address(at), np.uint8)) for at, size in sorted(storages)]
    grid = (*grid, 1, 1)[:3]
    fixed = dict(zip(program.parameters, arguments, strict=True)) | {"%ntid.x": 32 * warps}
    fixed |= {f"%nctaid.{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    with np.errstate(all="ignore"):
        for cta in list(itertools.product(*map(range, grid)))[:: -1 if backwards else 1]:
            own = fixed | {f"%ctaid.{axis}": index for axis, index in zip("xyz", cta, strict=True)}
            registers = {name: np.full(32, bits % 2**64, U64) for name, bits in own.items()}
            shared, lanes = np.full(shared_bytes, 0xFF, np.uint8), _LANES.astype(U64)
            numbers = [{"%laneid": lanes, "%tid.x": lanes + U64(32 * each)} for each in range(warps)]
            _run_cta([_Warp(program, memory, shared, registers | each).run() for each in numbers])
