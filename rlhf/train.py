"""`python -m rlhf.train`, the form that launchers start. The same as `rlhf train`."""

import sys

from rlhf.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
