"""What a kernel's PTX can do before it has waited: for the kernel in front of it, or for its own threads."""

import re
from itertools import pairwise

_ACCESS = re.compile(r"\b(?:ld|st|atom|red|cp\.async(?!\.bulk\.prefetch))\.\S*global\S*")


def early_accesses(ptx):
    """The kinds of access to global memory that some path reaches before it waits.

    A worker warpgroup may wait at an mbarrier instead. It starts only when the first warpgroup reaches barrier 1 too.
    """
    lines = [" ".join(line.partition("//")[0].split()) for line in ptx.splitlines()]
    waits = r"griddepcontrol\.wait|mbarrier\.try_wait"
    early = _reached(lines, waits + r"|barrier\.sync 1;")
    if early.count("barrier.sync 1;") > 1:
        early = _reached(lines, waits)
    return sorted({access for line in early for access in _ACCESS.findall(line)})


def _reached(lines, stop):
    labels = {line[:-1]: number for number, line in enumerate(lines) if re.fullmatch(r"\$L__\w+:", line)}
    starts, seen = [next(number for number, line in enumerate(lines) if ".entry" in line)], set()
    while starts:
        for number in range(starts.pop(), len(lines)):
            if number in seen:
                break
            seen.add(number)
            line = lines[number]
            if line.startswith("brx.idx"):  # Its table may stand anywhere, and is no code.
                table = re.search(rf"{re.escape(line.split()[-1][:-1])}: ?\.branchtargets(.*?);", " ".join(lines))
                starts += [labels[each] for each in re.findall(r"\$L__BB\w+", table[1])]
            elif re.search(r"\bbra\b", line):
                starts += [labels[each] for each in re.findall(r"\$L__BB\w+", line)]
            if re.match(rf"{stop}|bra\b|brx\.idx|ret;", line):
                break
    return [lines[number] for number in seen]


def unfenced_tma_loads(ptx):
    """How many TMA loads follow an mbarrier wait with no proxy fence in between."""
    steps = re.findall(r"mbarrier\.try_wait|fence\.proxy\.async|cp\.async\.bulk\.tensor\.\w+\.shared", ptx)
    return sum(first.startswith("mbarrier") and then.startswith("cp") for first, then in pairwise(steps))
