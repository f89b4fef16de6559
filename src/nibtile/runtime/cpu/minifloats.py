"""Small floating-point formats."""

from collections.abc import Sequence

from nibtile.runtime.cpu.functions import maximum
from nibtile.runtime.cpu.language import Value, constant, shuffle


def e4m3(bytes_: Value, factor: float = 1, order: Sequence[int] | None = None) -> Value:
    """In an fp16's place, an e4m3 is its value over 256. Bit 14 is then cleared, but NaN's seven ones carry into it.

    Taking the lanes in another `order` costs nothing.
    """
    if order is None:
        bits = bytes_.to("i16") << 7
    else:
        zero = constant(0, "i8", bytes_.lanes)
        bits = shuffle(bytes_, zero, [each for lane in order for each in (bytes_.lanes, lane)]).view("i16") >> 1
    return (bits ^ bits + 0x80 & 0x4000).view("half").to("float") * (256 * factor)


def round_minifloat(magnitudes: Value, mantissa_bits: int, least_exponent: int) -> tuple[Value, Value]:
    """The values and codes on a small format's grid: adding a power of two whose last place is the step rounds."""
    least, shift = 127 + least_exponent << 23, 23 - mantissa_bits
    power = maximum(magnitudes.view("i32") & 0x7F800000, least)
    magic = (power + (shift << 23)).view("float")
    shifted = magnitudes + magic
    return shifted - magic, (shifted.view("i32") & 31) + (power - least >> shift)
