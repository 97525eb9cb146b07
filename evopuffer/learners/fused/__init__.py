"""The CPU engine: one compiled kernel per member's update."""
