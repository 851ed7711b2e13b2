"""Starts processes with multiprocessing's spawn method. Each prints its part and its pid, and waits to be killed."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time

PR_SET_PDEATHSIG = 1


def work(part):
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.write(1, f"{part} {os.getpid()}\n".encode())
    while True:
        sum(range(50_000))
        time.sleep(0.01)


class Examples:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        work(f"loader{index}")


def train(rank):
    import torch

    if rank == 1:
        os.write(1, f"rank1 {os.getpid()}\n".encode())
        list(torch.utils.data.DataLoader(Examples(), num_workers=2, multiprocessing_context="spawn"))
    work(f"rank{rank}")


def with_torch():
    import torch.multiprocessing

    torch.multiprocessing.spawn(train, nprocs=2)


def plain():
    context = multiprocessing.get_context("spawn")
    pool = context.Pool(2)
    pool.map_async(work, ["pool0", "pool1"], 1)
    ranks = [context.Process(target=work, args=(f"rank{rank}",)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    ranks[0].join()


if __name__ == "__main__":
    sys.stdin.readline()
    {"torch": with_torch, "plain": plain}[sys.argv[1]]()
