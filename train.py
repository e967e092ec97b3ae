"""Fine-tune a model. `python train.py --help` lists the flags."""

import sys

from fsdpqlora.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
