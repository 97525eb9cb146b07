"""Evolve a population of PPO agents: the same as `evopuffer train`."""

import sys

from evopuffer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
