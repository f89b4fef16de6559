"""The sum of squares that every norm starts from."""

from nibtile.runtime.cpu.arrays import Array
from nibtile.runtime.cpu.functions import fma, sqrt, total
from nibtile.runtime.cpu.language import Value, Variable, loop, zeros


def sum_of_squares(row: Array, lanes: int) -> Value:
    acc = Variable(zeros(lanes))
    for at in loop(0, row.shape[0], lanes):
        values = row.load(at, lanes)
        acc.set(fma(values, values, acc))
    return total(acc)


def inverse_rms(row: Array, eps: Value, lanes: int) -> Value:
    return 1 / sqrt(sum_of_squares(row, lanes) / row.shape[0].to("float") + eps)
