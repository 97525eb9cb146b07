"""`train_population.py` without the final plot, which takes longer than many a test's run."""

import sys

from evopuffer.cli.main import main
from evopuffer.report import plots

plots._write_fitness_plot = lambda folder: None

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
