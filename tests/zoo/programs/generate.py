"""generate.py FAULT: decodes tokens through the stand-in for CUDA, until it is killed. It needs no PyTorch."""

import ctypes
import json
import os
import sys
import time

FAULT = sys.argv[1]
MS = 10**6
cuda = ctypes.CDLL("./libcudart.so")


class Decoder:
    def __init__(self):
        self.cache = []

    def attend(self):
        cuda.cudaLaunchKernel(250 * MS)
        cuda.cudaLaunchKernel(250 * MS)

    def attend_by_head(self):
        for _ in range(500):
            cuda.cudaLaunchKernel(3000)
            cuda.cudaLaunchKernel(1000)

    def pick_token(self):
        cuda.cudaLaunchKernel(30 * MS)
        cuda.cudaMemcpyAsync()

    def detokenize(self):
        end = time.monotonic() + 0.025
        while time.monotonic() < end:
            json.dumps(list(range(20)))

    def call_filter_service(self):
        time.sleep(1.2)

    def extend_cache(self):
        self.cache.append(bytearray(b"k") * 25_000_000)

    def step(self):
        if FAULT == "host-sync":
            self.pick_token()
        elif FAULT == "launch-bound":
            self.attend_by_head()
        else:
            self.attend()
        self.detokenize()
        if FAULT in ("oom", "memory-growth"):
            self.extend_cache()
        cuda.cudaStreamSynchronize()
        if FAULT == "gpu-idle":
            self.call_filter_service()


cuda.cudaInitDevice()
decoder = Decoder()
os.write(1, b"%d\n" % os.getpid())
while True:
    decoder.step()
