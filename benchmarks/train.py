"""train.py SIZE: a PyTorch training loop on two threads. It warms up, says "ready", and waits for a line."""

import os
import sys

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(2)
model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, stride=2, padding=1),
    nn.Flatten(2),
    nn.TransformerEncoderLayer(256, 4, 512, batch_first=True),
    nn.Flatten(),
    nn.Linear(64 * 256, 10),
)
optimizer = torch.optim.Adam(model.parameters())


def train_step():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.randn(16, 3, 32, 32)), torch.randint(10, (16,))).backward()
    optimizer.step()


train_step()
print("ready", flush=True)
sys.stdin.readline()
for _ in range(round(float(sys.argv[1]) * 60)):
    train_step()
os._exit(0)
