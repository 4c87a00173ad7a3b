"""The Hydra entry point, equivalent to `stancelab train`."""

import sys

from stancelab.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
