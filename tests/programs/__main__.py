import sys
from pathlib import Path

from tests.programs import build_for_guests

Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
build_for_guests(sys.argv[1])
