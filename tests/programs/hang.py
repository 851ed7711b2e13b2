"""hang.py STEPS [SECONDS], for torchrun: after that long the last rank blocks on a lock, and the others wait for it.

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


def warm_up(seconds):
    weights, end_s = torch.ones(512, 512), time.monotonic() + seconds
    goes_on = torch.ones(1)
    while goes_on.item():
        goes_on[0] = (weights @ weights).any() and time.monotonic() < end_s
        dist.all_reduce(goes_on, dist.ReduceOp.MIN)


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
if sys.argv[2:]:
    warm_up(float(sys.argv[2]))
train(int(sys.argv[1]))
