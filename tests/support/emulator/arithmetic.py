"""PTX's instructions that touch only registers. A register is the bits of 32 lanes, as uint64."""

import operator

import numpy as np
import torch

U64 = np.uint64
_FLOATS = {"f32", "f16", "bf16", "f16x2", "bf16x2"}
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def bits_of(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("bfsu"))


def read(bits, kind):
    """Floats come as float64, with an axis in front for a pair's halves."""
    if kind.endswith("x2"):
        return read(np.stack([bits, bits >> U64(16)]), kind[:-2])
    if kind == "f16":
        return bits.astype(np.uint16).view(np.float16).astype(np.float64)
    if kind in _FLOATS:
        return (bits << U64(32 - bits_of(kind))).astype(np.uint32).view(np.float32).astype(np.float64)
    spare = 64 - bits_of(kind)
    return (bits << U64(spare)).view(np.int64) >> spare if kind[0] == "s" else bits << U64(spare) >> U64(spare)


def write(values, kind):
    if kind.endswith("x2"):
        low, high = write(values, kind[:-2])
        return low | high << U64(16)
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16).astype(U64)
    if kind in _FLOATS:
        bits = values.astype(np.float32).view(np.uint32).astype(U64)
        rounded = bits + U64(0x7FFF) + (bits >> U64(16) & U64(1)) >> U64(16) if kind == "bf16" else bits
        return np.where(np.isnan(values), U64(2 ** (bits_of(kind) - 1) - 1), rounded)
    return values.astype(U64) & U64(2 ** bits_of(kind) - 1)


def _divide(a, b):
    return a / b if a.dtype == np.float64 else (a - np.fmod(a, b)) // b


def _field(a, start, length):
    spare = (64 - length.astype(np.int64)).astype(a.dtype)
    return a >> start.astype(a.dtype) << spare >> spare


def _permute(a, b, selector):
    both, result = a | b << U64(32), np.zeros(32, U64)
    for place in range(4):
        choice = selector >> U64(4 * place)
        byte = both >> (choice & U64(7)) * U64(8) & U64(255)
        result |= np.where(choice & U64(8), (byte >> U64(7)) * U64(255), byte) << U64(8 * place)
    return result


def _lookup(a, b, c, table):
    terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table[0] >> i & 1]
    return np.bitwise_or.reduce(terms)


_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "mov": lambda a: a, "cvta": lambda a: a},
    **dict.fromkeys(["mad", "fma"], lambda a, b, c: a * b + c),
    **{"min": np.fmin, "max": np.fmax, "div": _divide, "rem": np.fmod, "popc": np.bitwise_count},
    **{"ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rsqrt": lambda a: a**-0.5, "rcp": lambda a: 1 / a},
    **{"bfe": _field, "prmt": _permute, "lop3": _lookup, "copysign": lambda a, b: np.copysign(b, a)},
}


def _compare(parts):
    relation, kind = parts[1], parts[-1]

    def compare(a, b):
        a, b = read(a, kind), read(b, kind)
        unordered = (a != a) | (b != b)
        if relation in ("nan", "num"):
            return (unordered == (relation == "nan")).astype(U64)
        return np.where(unordered, relation.endswith("u"), _COMPARISONS[relation[:2]](a, b)).astype(U64)

    assert len(parts) == 3, parts
    return compare


def _convert(parts):
    target, source = parts[-2:]
    if source == "e4m3x2":
        return lambda a: write(_E4M3[np.stack([a, a >> U64(8)]) & U64(255)], target)
    if target.endswith("x2"):
        assert source == "f32", parts
        return lambda high, low: write(read(np.stack([low, high]), source), target)
    if target == "tf32":
        return lambda a: a + U64(0x1000) & U64(0xFFFF_E000)
    rounding = {"rzi": np.trunc, "rmi": np.floor, "rni": np.rint}.get(parts[1], lambda a: a)
    return lambda a: write(rounding(read(a, source)), target)


def function_of(parts):
    """From the bits of an instruction's sources to those of its result."""
    name, kind = parts[0], parts[-1]
    if name in ("setp", "cvt"):
        return _compare(parts) if name == "setp" else _convert(parts)
    if name == "selp":
        return lambda a, b, choice: np.where(choice, a, b)
    if name == "shf":
        if parts[1] == "l":
            return lambda a, b, by: (read(a, kind) | b << U64(32)) << (by & U64(31)) >> U64(32)
        return lambda a, b, by: write((read(a, kind) | b << U64(32)) >> (by & U64(31)), kind)
    if name in ("shl", "shr"):
        shift = operator.lshift if name == "shl" else operator.rshift
        return lambda a, by: write(shift(a := read(a, kind), read(by, "u32").astype(a.dtype)), kind)
    if "wide" in parts:
        wide = f"{kind[0]}{2 * bits_of(kind)}"
        return lambda a, b, c=0: write((read(a, kind) * read(b, kind)).astype(U64) + c, wide)
    if "hi" in parts:
        assert bits_of(kind) < 64, parts
        return lambda a, b: write(read(a, kind) * read(b, kind) >> bits_of(kind), kind)
    function = {"min": np.minimum, "max": np.maximum}[name] if "NaN" in parts else _PLAIN[name]
    kind = "b32" if name == "mov" and kind == "f32" else kind
    return lambda *sources: write(function(*[read(each, kind) for each in sources]), kind)


def mma(a, b, acc, kind):
    """m16n8k16, or m16n8k8 in tf32, from registers stacked along a first axis."""
    a, b = (read(each & U64(0xFFFF_E000), "f32") if kind == "tf32" else read(each, kind + "x2") for each in (a, b))
    a = a.reshape(-1, 2, 2, 8, 4).transpose(2, 3, 1, 4, 0).reshape(16, -1)
    b = b.reshape(-1, 2, 8, 4).transpose(1, 3, 0, 2).reshape(-1, 8)
    return write(read(acc, "f32") + (a @ b).reshape(2, 8, 4, 2).transpose(0, 3, 1, 2).reshape(4, 32), "f32")
