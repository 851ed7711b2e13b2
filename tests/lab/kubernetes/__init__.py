"""A Kubernetes cluster whose one node is the lab's guest, and the checks of the shipped manifests on it."""

from pathlib import Path

HERE = Path(__file__).parent
