import sys

from hrrd.cli import main

sys.exit(main())
