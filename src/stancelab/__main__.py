"""Entry point of `python -m stancelab`."""

import sys

from stancelab.cli import main

sys.exit(main())
