"""The training script. `python train.py [KEY=VALUE ...]` is the same as `retort train`."""

import sys

from retort.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
