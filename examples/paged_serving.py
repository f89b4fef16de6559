"""A paged serving loop for one MLA layer of DeepSeek-V3's widths, with random weights and tokens.

Requests arrive, are prefilled, decode side by side and leave. On a GPU, the decode step is one CUDA graph that is
captured once: only the contents of its tensors change, and nothing is planned on the host.
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nibtile import mla

HEADS, NOPE, ROPE, LATENT, VALUE, SCALE = 16, 128, 64, 512, 128, 0.1352
SEATS, PAGE_SIZE, MOST_PAGES = 4, 64, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


@dataclass
class Request:
    length: int  # of its prompt at first
    tokens_left: int
    pages: list[int] = field(default_factory=list)

    def slot_of(self, position: int) -> int:
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


class Server:
    def __init__(self) -> None:
        self.weight = normal(HEADS, NOPE + VALUE, LATENT) * LATENT**-0.5
        self.caches = normal(SEATS * MOST_PAGES, PAGE_SIZE, LATENT + ROPE).split([LATENT, ROPE], -1)
        self.free_pages = list(range(SEATS * MOST_PAGES))
        self.seated: dict[int, Request] = {}

        # What the decode step reads. An empty seat has slot -1 and length 0.
        self.q, self.new_rows = normal(SEATS, 1, HEADS, NOPE + ROPE), normal(SEATS, LATENT + ROPE)
        self.table = torch.zeros(SEATS, MOST_PAGES, dtype=torch.int32, device=DEVICE)
        self.slots, self.lengths = torch.full_like(self.table[:, 0], -1), torch.zeros_like(self.table[:, 0])
        self.out = normal(SEATS, 1, HEADS, VALUE)
        self.replay = captured(self.decode_step)

    def decode_step(self) -> None:
        mla.append(*self.new_rows.split([LATENT, ROPE], -1), *self.caches, self.slots)
        q_nope, q_rope = self.q.split([NOPE, ROPE], -1)
        q_latent = torch.einsum("bshn,hnl->bshl", q_nope, self.weight[:, :NOPE])
        sums = mla.attention(q_latent, q_rope, *self.caches, self.lengths, scale=SCALE, block_table=self.table)
        self.out.copy_(torch.einsum("bshl,hvl->bshv", sums, self.weight[:, NOPE:]))

    def make_room(self, seat: int, request: Request) -> None:
        while len(request.pages) * PAGE_SIZE < request.length:
            request.pages.append(self.free_pages.pop())
            self.table[seat, len(request.pages) - 1] = request.pages[-1]

    def prefill(self, seat: int, request: Request) -> Tensor:
        self.seated[seat], tokens = request, request.length
        self.make_room(seat, request)
        slots = torch.tensor([request.slot_of(position) for position in range(tokens)], device=DEVICE)
        mla.append(normal(tokens, LATENT), normal(tokens, ROPE), *self.caches, slots)
        q, length = (normal(1, tokens, HEADS, NOPE), normal(1, tokens, HEADS, ROPE)), slots.new_tensor([tokens])
        return mla.prefill(
            *q, *self.caches, length, self.weight, scale=SCALE, block_table=self.table[seat, None], max_length=tokens
        )

    def decode(self) -> Tensor:
        slots, lengths = [-1] * SEATS, [0] * SEATS
        for seat, request in self.seated.items():
            request.length, request.tokens_left = request.length + 1, request.tokens_left - 1
            self.make_room(seat, request)
            slots[seat], lengths[seat] = request.slot_of(request.length - 1), request.length
        self.slots.copy_(torch.tensor(slots))
        self.lengths.copy_(torch.tensor(lengths))
        self.q.normal_()  # a model would compute these two from the last tokens
        self.new_rows.normal_()
        self.replay()
        return self.out

    def release_finished(self) -> None:
        for seat in [seat for seat, request in self.seated.items() if request.tokens_left == 0]:
            self.free_pages += self.seated.pop(seat).pages


def captured(step: Callable[[], None]) -> Callable[[], None]:
    if DEVICE != "cuda":
        return step
    step()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main() -> None:
    random.seed(0)
    waiting = [Request(random.randint(20, 400), random.randint(5, 40)) for _ in range(10)]
    server, tokens, steps, start = Server(), 0, 0, time.perf_counter()
    while waiting or server.seated:
        for seat in set(range(SEATS)) - set(server.seated):
            if waiting:
                server.prefill(seat, waiting.pop())
        server.decode()
        tokens, steps = tokens + len(server.seated), steps + 1
        server.release_finished()
    print(f"{tokens} tokens in {steps} steps on {DEVICE}, {time.perf_counter() - start:.1f} s with compilation")


if __name__ == "__main__":
    main()
