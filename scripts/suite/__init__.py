"""The benchmark suite, which compares models and searches on paired seeds: `python -m scripts.suite.run`."""
