"""The same as ``fedflower run``: with no arguments, the digits demo on Flower's engine."""

import sys

from fedflower.cli.main import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
