"""loader.py STEPS BATCH_SIZE: trains on images that two DataLoader workers augment, more slowly than they are used.

It says "ready" after its imports, and starts when it gets a line.
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset

STEPS, BATCH_SIZE = map(int, sys.argv[1:])


def augment(image):
    image = image.rotate(10)
    image = image.filter(ImageFilter.GaussianBlur(4))  # the hot line
    return image.resize((32, 32))


def brightness(pixels):
    total = 0
    for value in pixels.flatten().tolist() * 8:
        total += value
    return total


class Images(Dataset):
    def __len__(self):
        return STEPS * BATCH_SIZE

    def __getitem__(self, index):
        pixels = np.array(augment(Image.new("RGB", (320, 320), (index % 256, 0, 0))))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, brightness(pixels) % 10


def train(model, optimizer):
    for images, labels in DataLoader(Images(), BATCH_SIZE, num_workers=2):  # the waiting line
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


torch.set_num_threads(1)
network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 30 * 30, 10))
sgd = torch.optim.SGD(network.parameters(), 0.01)
print("ready", flush=True)
input()
train(network, sgd)
