"""A fault of ptxas 12 that shows in machine code: it adds to a wgmma's descriptor before it has computed it.

A descriptor's upper word holds only strides and the swizzle. So on every path it must come from constants alone.
"""

import re

_INSTRUCTION = re.compile(r"(?:(\.L_x_\d+):|/\*[0-9a-f]+\*/\s+(@!?\w+ )?([\w.]+) ?(.*?) ?;)")
_PLACE = re.compile(r"[-~]?(U?R)(\d+)|\[(R1)(?:\+(\w+))?\]")
_ARITHMETIC = re.compile(r"U?(MOV|IADD3|LOP3|SEL)|VIADD|IMAD|R2UR|CS2R|STL|LDL")


def _words(operand, count):
    """The registers or stack slots that it names. Each word of a constant is None."""
    if place := _PLACE.match(operand):
        first = int(place[2]) if place[1] else int(place[4] or "0", 16) // 4
        return [(place[1] or "stack", first + each) for each in range(count)]
    return [None if re.fullmatch(r"[-~]?(0x\w+|[US]?RZ)", operand) else operand] * count


def _step(name, operands, constants):
    count = 4 if ".128" in name else 2 if re.search(r"\.64|\.WIDE|CS2R$", name) else 1
    if not operands or re.match(r"U?[IF]SETP|HGMMA|QGMMA|BRX|BAR|WARPSYNC|USETMAXREG", name):
        return constants
    if operands[-1] == "0x3c" and "LOP3" in name:  # three of these swap two registers
        return constants | set(_words(operands[0], 1))
    written, *sources = (_words(each, count) for each in operands)
    made = {
        word
        for word, *inputs in zip(written, *sources, strict=True)
        if _ARITHMETIC.match(name) and all(each is None or each in constants for each in inputs)
    }
    return constants - set(written) | made


def broken_descriptors(code):
    """How many wgmmas have such a descriptor."""
    lines = _INSTRUCTION.findall(code)
    labels = {label: number for number, (label, *_) in enumerate(lines) if label}
    waiting, seen, found = [(0, set())], {}, set()
    while waiting:
        start, constants = waiting.pop()
        for number in range(start, len(lines)):
            label, condition, name, listed = lines[number]
            if label:
                if label in seen and constants >= seen[label]:
                    break
                seen[label] = constants = constants & seen.get(label, constants)
                continue
            operands = [each for each in listed.split(", ") if not re.fullmatch(r"!?U?P\w", each)]
            if "GMMA" in name:
                first = int(re.search(r"gdesc\[UR(\d+)", listed)[1])
                uppers = {("UR", first + 3), ("UR", first + (1 if "gdesc" in operands[1] else 3))}
                found |= set() if uppers <= constants else {number}
            constants = _step(name, operands, constants)
            if name.startswith(("BRA", "BRX")):
                waiting += [(labels[each], constants) for each in re.findall(r"\.L_x_\d+", listed)]
            if name in ("BRA", "BRX", "EXIT") and not condition and not re.match(r"!?U?P\d", listed):
                break
    return len(found)
