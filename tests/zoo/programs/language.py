"""language.py FAULT: trains a small transformer until it is killed. A thread makes its input."""

import os
import pickle
import queue
import random
import sys
import threading
import time
import zlib

import torch
import torch.distributed as dist
from torch import nn

FAULT = sys.argv[1]
RANK = int(os.environ.get("RANK", 0))
TROUBLE_AFTER_S, PAUSE_S = 4, 13
TEXT = str(list(range(20_000))).encode()


def tokenize(repeats):
    for _ in range(repeats):
        zlib.compress(TEXT)


def open_shard(number):
    with open(f"{os.environ['DATA']}/shard-{number}", "rb") as file:
        return file.read()


def produce(batches):
    while True:
        if FAULT == "data-loader":
            tokenize(15)
        batches.put(torch.randint(1000, (8, 64)))


def watch_temperature():
    total = 0
    while True:
        total = (total + 1) % 1000


def score(logits):
    return logits.softmax(-1).max()


class Trainer:
    def __init__(self):
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.model = nn.Sequential(nn.Embedding(1000, 64), layer, nn.Linear(64, 1000))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.batches, self.seen = queue.Queue(4), {}
        self.steps, self.start = 0, None
        self.score = torch.compile(score, backend="aot_eager", dynamic=False) if "compil" in FAULT else None

    def wait_for_shard(self):
        while "shard" not in self.seen:
            pass

    def check_vocabulary(self):
        raise KeyError("<unk>")

    def log_to_server(self):
        time.sleep(0.03)

    def build_features(self):
        self.seen["features"] = [{"span": [number, [number]]} for number in range(60_000)]

    def cache_tokens(self):
        self.seen[self.steps] = random.randbytes(600_000)

    def write_state(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with open("language.pkl", "wb") as file:
                pickle.dump([self.model.state_dict(), bytes(20_000_000)], file)
                os.fsync(file.fileno())

    def perplexity(self):
        end = time.monotonic() + PAUSE_S
        while time.monotonic() < end:
            with torch.no_grad():
                self.model(self.batches.get()).logsumexp(-1).mean()

    def build_kernels(self, tokens):
        end, depth = time.monotonic() + PAUSE_S, 1
        while time.monotonic() < end:
            torch._dynamo.reset()
            torch.compile(nn.Sequential(*[self.model[1]] * depth), backend="aot_eager")(self.model[0](tokens))
            depth += 2

    def average_gradients(self):
        gradients = torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])
        dist.all_reduce(gradients)

    def once(self, tokens):
        """What goes wrong, or only takes long, one time."""
        if FAULT == "hang":
            self.wait_for_shard()
        if FAULT == "crash":
            self.check_vocabulary()
        if FAULT == "long-checkpoint":
            self.write_state(PAUSE_S)
        if FAULT == "evaluation":
            self.perplexity()
        if FAULT == "compiling":
            self.build_kernels(tokens)

    def train_step(self, tokens):
        logits = self.model(tokens)
        if FAULT == "recompile" and self.steps % 10 == 0:
            self.score(logits.detach()[:, : 2 + self.steps // 10])
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        if dist.is_initialized():
            self.average_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train_epoch(self):
        for _ in range(50):
            tokens = self.batches.get()
            self.steps += 1
            if RANK == 0 and self.start and time.monotonic() > self.start + TROUBLE_AFTER_S:
                self.start = None
                self.once(tokens)
            if FAULT == "straggler" and RANK == 0:
                self.log_to_server()
            if FAULT == "slow-storage":
                open_shard(self.steps)
            if FAULT == "gc":
                self.build_features()
            if FAULT == "memory-growth":
                self.cache_tokens()
            self.train_step(tokens)

    def fit(self):
        self.start = time.monotonic()
        while True:
            self.train_epoch()
            if FAULT == "checkpoint":
                self.write_state(0.8)

    def answer_prompts(self):
        prompts = queue.Queue()

        def ask():
            for _ in range(TROUBLE_AFTER_S * 40):
                prompts.put(self.batches.get())
                time.sleep(0.025)

        threading.Thread(target=ask).start()
        while True:
            prompt = prompts.get()
            self.model(prompt).argmax()


torch.set_num_threads(1)
if FAULT == "recompile":
    torch._dynamo.config.recompile_limit = 10_000
if "RANK" in os.environ:
    dist.init_process_group("gloo")
trainer = Trainer()
threading.Thread(target=produce, args=(trainer.batches,), daemon=True).start()
if FAULT == "gil":
    threading.Thread(target=watch_temperature, daemon=True).start()
os.write(1, b"%d\n" % os.getpid())
trainer.answer_prompts() if FAULT == "idle-server" else trainer.fit()
