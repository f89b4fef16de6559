"""Running jobs in processes of their own, so that one that hangs or breaks its CUDA context stops no other."""

import contextlib
import multiprocessing
import os
import queue
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from nibtile.audit.comparing import Fault
from nibtile.audit.jobs import Job
from nibtile.runtime.tiers import use_tier

_MOST_SECONDS = 600  # of one job


class Outcome(NamedTuple):
    job: Job
    state: str  # "passed", "failed", or "skipped" for want of memory
    calls: int = 0
    reason: str = ""


def _attempt(job: Job, device: torch.device) -> Outcome:
    try:
        with use_tier(job.tier):
            calls = job.run(device)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return Outcome(job, "passed", calls)
    except Exception as error:
        # A launch allocates too, for a kernel's code and its stack, and Triton then raises a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
            return Outcome(job, "skipped", reason="too little memory")
        lines = (
            traceback.format_exception_only(error)
            if isinstance(error, Fault)
            else traceback.format_exception(error, limit=-6)
        )
        return Outcome(job, "failed", reason="".join(lines))


def _serve(line: Connection, device: torch.device) -> None:
    os.setpgrp()  # so that a sanitizer ends with it
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with contextlib.suppress(EOFError):
        while True:
            outcome = _attempt(line.recv(), device)
            with contextlib.suppress(torch.AcceleratorError):
                torch.cuda.empty_cache()
            line.send(outcome)


class _Worker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process: multiprocessing.process.BaseProcess | None = None

    def run(self, job: Job) -> Outcome:
        if self._process is None:
            self._line, theirs = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, self._device))
            self._process.start()
            theirs.close()
        reason = f"it did not end in {_MOST_SECONDS} seconds"
        try:
            self._line.send(job)
            outcome = self._line.recv() if self._line.poll(_MOST_SECONDS) else Outcome(job, "failed", reason=reason)
        except (EOFError, OSError):
            outcome = Outcome(job, "failed", reason="its process died")
        if outcome.state == "failed" and Fault.__name__ not in outcome.reason.partition("\n")[0]:
            self.stop()
        return outcome

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def outcomes_of(jobs: Sequence[Job], device: torch.device, processes: int, gib: float) -> Iterator[Outcome]:
    """As they end. Each starts once its memory fits in `gib`, or alone. One that still lacks memory is tried alone."""
    idle, ended = [_Worker(device) for _ in range(processes)], queue.SimpleQueue[tuple[_Worker, Outcome]]()
    workers, waiting, free = list(idle), list(jobs), gib
    try:
        while waiting or len(idle) < processes:
            job = next((each for each in waiting if each.gib <= free or len(idle) == processes), None)
            if idle and job is not None:
                if job.gib > gib:  # even an idle process holds memory
                    for other in idle[:-1]:
                        other.stop()
                waiting.remove(job)
                free -= job.gib
                threading.Thread(
                    target=lambda w, j: ended.put((w, w.run(j))), args=(idle.pop(), job), daemon=True
                ).start()
                continue
            worker, outcome = ended.get()
            idle.append(worker)
            free += outcome.job.gib
            if outcome.state == "skipped" and outcome.job.gib <= gib:
                waiting.append(outcome.job._replace(gib=int(gib) + 1))
            else:
                yield outcome
    finally:
        for worker in workers:
            worker.stop()
