"""hang.py STEPS, for torchrun: after so many steps the last rank blocks on a lock, and the others wait for it.

Each rank then prints its rank, its pid and the time.
"""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist

LOCK = threading.Lock()


def refresh_cache():
    LOCK.acquire()  # the stuck line


def synchronize(tensor):
    dist.all_reduce(tensor)  # the waiting line


def train(steps):
    weights = torch.ones(128, 128)
    for step in range(steps + 1):
        gradient = weights @ weights
        if step == steps:
            os.write(1, f"{dist.get_rank()} {os.getpid()} {time.monotonic_ns()}\n".encode())
            if dist.get_rank() == dist.get_world_size() - 1:
                refresh_cache()
        synchronize(gradient)


LOCK.acquire()
dist.init_process_group("gloo")
train(int(sys.argv[1]))
