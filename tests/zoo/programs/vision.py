"""vision.py FAULT SECONDS: trains a small CNN with a DataLoader worker and, under torchrun, DistributedDataParallel."""

import ctypes
import gc
import http.server
import os
import sys
import threading
import time
import urllib.request

import torch
import torch.distributed as dist
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset

FAULT, SECONDS = sys.argv[1], float(sys.argv[2])
RANK = int(os.environ.get("RANK", 0))
IS_LAST = int(os.environ.get("WORLD_SIZE", 1)) == RANK + 1
TROUBLE_AFTER_S, PAUSE_S = 4, 13
CACHE_LOCK = threading.Lock()
HISTORY = []


def refresh_cache():
    with CACHE_LOCK:
        HISTORY.clear()


def download_label():
    time.sleep(3600)


def sort_boxes():
    return sorted(range(150_000), key=lambda box: -box % 977)[:10]


def augment():
    Image.new("RGB", (320, 320)).filter(ImageFilter.GaussianBlur(4))


def read_image(index):
    with open(f"{os.environ['DATA']}/{index}.jpg", "rb") as file:
        return file.read()


def upload_metrics():
    while True:
        "".join(str(number) for number in range(20_000))


def tidy_up():
    gc.collect()


def remember():
    HISTORY.append(torch.ones(200_000))


def decode_header():
    return ctypes.string_at(0)


def save_checkpoint(model, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        with open("vision.pt", "wb") as file:
            torch.save({"model": model.state_dict(), "moments": torch.ones(4_000_000)}, file)
            os.fsync(file.fileno())


def measure_accuracy(model):
    end = time.monotonic() + PAUSE_S
    with torch.no_grad():
        while time.monotonic() < end:
            model(torch.rand(16, 3, 32, 32)).argmax(1)


def normalise(images, scale):
    return (images - images.mean()).relu() * scale


class Images(Dataset):
    def __init__(self):
        self.start = time.monotonic()

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if FAULT == "data-loader":
            augment()
        if FAULT == "slow-storage":
            read_image(index)
        if FAULT == "hang-in-worker" and time.monotonic() > self.start + TROUBLE_AFTER_S:
            download_label()
        return torch.rand(3, 32, 32), index % 10


def once(network, images, compiled):
    """What goes wrong, or only takes long, one time."""
    if FAULT == "hang" and IS_LAST:
        refresh_cache()
    if FAULT == "crash" and IS_LAST:
        decode_header()
    if FAULT == "long-checkpoint" and RANK == 0:
        save_checkpoint(network, PAUSE_S)
    if FAULT == "evaluation" and RANK == 0:
        measure_accuracy(network)
    if FAULT == "compiling":
        compiled(images, 1)


def train(network):
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    backend = "inductor" if FAULT == "compiling" else "aot_eager"
    compiled = torch.compile(normalise, backend=backend, dynamic=False) if "compil" in FAULT else None
    os.write(1, b"%d\n" % os.getpid())
    start, has_happened = time.monotonic(), False
    for step, (images, labels) in enumerate(DataLoader(Images(), 16, num_workers=1)):
        elapsed_s = torch.tensor(time.monotonic() - start)
        if dist.is_initialized():
            dist.broadcast(elapsed_s, 0)
        if elapsed_s > SECONDS:
            break
        if elapsed_s > TROUBLE_AFTER_S and not has_happened:
            has_happened = True
            once(network, images, compiled)
        if FAULT == "straggler" and IS_LAST:
            sort_boxes()
        if FAULT == "checkpoint" and step % 40 == 39:
            save_checkpoint(network, 1)
        if FAULT == "gc" and step % 5 == 0:
            tidy_up()
        if FAULT == "memory-growth":
            remember()
        if FAULT == "recompile" and step % 5 == 0:
            compiled(images, step)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()


def serve(network):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200, str(network(torch.rand(16, 3, 32, 32)).argmax()))
            self.end_headers()

    def ask():
        end, opener = time.monotonic() + TROUBLE_AFTER_S, urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while time.monotonic() < end:
            opener.open(f"http://127.0.0.1:{server.server_port}").close()
            time.sleep(0.01)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=ask).start()
    threading.Timer(SECONDS, server.shutdown).start()
    os.write(1, b"%d\n" % os.getpid())
    server.serve_forever()


def main():
    torch.set_num_threads(24 if FAULT == "oversubscribed" else 1)
    if FAULT == "recompile":
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    if FAULT == "gil":
        threading.Thread(target=upload_metrics, daemon=True).start()
    CACHE_LOCK.acquire()
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 28**2, 10)]
    (serve if FAULT == "idle-server" else train)(nn.Sequential(*layers))
    if dist.is_initialized():
        dist.destroy_process_group()


main()
