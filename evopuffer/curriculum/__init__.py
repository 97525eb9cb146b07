"""What the population plays next: the stage, the reviews of earlier ones, and the ranges of the parameters."""
