"""Trains a small transformer on one thread, for ever. It says "ready" after its first step."""

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = nn.Sequential(nn.Embedding(100, 64), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(64 * 16, 10))
optimizer = torch.optim.Adam(model.parameters())


def train_step():
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(torch.randint(100, (8, 16))), torch.randint(10, (8,)))
    loss.backward()
    optimizer.step()


train_step()
print("ready", flush=True)
while True:
    train_step()
