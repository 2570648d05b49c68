"""Offsets for blocks with known lifetimes, and the CSV file that lists them."""

# Seconds for an exact plan. It stands here so that naming it loads no planner.
DEFAULT_TIME_LIMIT = 10.0
