"""Coroutines, generators, classes, recursion and callbacks from C, for ever. It says "ready" first."""

import asyncio
import dataclasses
import json
import re

WORD = re.compile(r"[a-z]+")


@dataclasses.dataclass
class Order:
    number: int
    text: str

    def price(self):
        total = 0
        for letter in self.text:
            total += ord(letter) % 7
        return total


def orders(count):
    for number in range(count):
        yield Order(number, f"order {number} of many things")


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def shout(match):
    return match[0].upper()


def parse(count):
    chosen = sorted(orders(count), key=lambda order: order.price())
    return [WORD.sub(shout, order.text) for order in chosen]


def checksum(texts):
    value = 0
    for text in texts:
        for letter in text:
            value = (value * 31 + ord(letter)) % 65521
    return value


async def fetch(count):
    await asyncio.sleep(0)
    return json.loads(json.dumps(parse(count)))


async def handle(queue):
    while True:
        count = await queue.get()
        checksum(await fetch(count))
        fibonacci(12)


async def main():
    queue = asyncio.Queue(4)
    handlers = [asyncio.create_task(handle(queue)) for _ in range(3)]
    print("ready", flush=True)
    while handlers:
        await queue.put(30)


asyncio.run(main())
