"""Flags in a workspace that is never cleared, by which one CTA tells another that it has written something.

A flag is 64 bits, and is raised when it equals a nonce. Its reader lowers it, so that a graph's next replay, which has
the same nonce, finds it down. A call can be interrupted between two launches, and then nobody lowers it. So where one
kernel raises a flag for another, every call takes a new nonce, to which an earlier call's flags mean nothing.
"""

import itertools
import secrets

from nibtile.runtime import recording

MARKS = 2**16  # A nonce and the numbers after it that are free for a protocol's other states.
_next_nonce = itertools.count(1 << 62 | secrets.randbits(45) * MARKS, MARKS).__next__  # where other data is unlikely


def new_nonce() -> int:
    recorder = recording.current()
    return _next_nonce() if recorder is None else recorder.draw(_next_nonce)
