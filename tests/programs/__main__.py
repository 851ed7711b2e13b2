import sys
from pathlib import Path

from tests.programs import build

Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
build(sys.argv[1])
