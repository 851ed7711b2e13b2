"""Makes functions with exec, runs each for between a moment and a while, and drops it. It says "ready" first."""

import itertools


def lasting(n):
    for _ in range(n):
        pass


print("ready", flush=True)
for number in itertools.count():
    names = {}
    exec(f"def made_{number:06}(n):\n    for _ in range(n):\n        pass", names)
    names.pop(f"made_{number:06}")(10 ** (3 + number % 4))
    lasting(100_000)
