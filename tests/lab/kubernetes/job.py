"""The pods' Python program: computes in a known function, until the file that is its argument exists."""

import os
import sys
import time


def multiply():
    total = 0
    for number in range(100_000):
        total += number * number
    return total


def run_until(path):
    while not os.path.exists(path):
        multiply()
        time.sleep(0.05)


run_until(sys.argv[1])
