"""diffusion.py FAULT SECONDS: a loop that feeds a GPU through the stand-in for CUDA. It needs no PyTorch."""

import ctypes
import os
import sys
import time

FAULT, SECONDS = sys.argv[1], float(sys.argv[2])
MS = 10**6
cuda = ctypes.CDLL("./libcudart.so")
item = cuda._ZN2at6native24_local_scalar_dense_cudaERKNS_6TensorE
FRAMES = []


def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def denoise():
    cuda.cudaLaunchKernel(600 * MS)


def plot_samples():
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        sum(range(1000))


def clip_gradients():
    for _ in range(20):
        cuda.cudaLaunchKernel(20 * MS)
        item()
        work(0.02)


def update_each_parameter():
    for _ in range(2000):
        cuda.cudaLaunchKernel(2000)


def keep_frames():
    FRAMES.append(b"x" * 30_000_000)


def main():
    cuda.cudaInitDevice()
    os.write(1, b"%d\n" % os.getpid())
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        if FAULT == "host-sync":
            clip_gradients()
        elif FAULT == "launch-bound":
            update_each_parameter()
        else:
            denoise()
        work(0.05)
        if FAULT in ("oom", "memory-growth"):
            keep_frames()
        cuda.cudaStreamSynchronize()
        if FAULT == "gpu-idle":
            plot_samples()


main()
