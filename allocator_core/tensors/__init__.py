"""Shapes and types on top of regions, memory groups and offset planning."""

# Seconds for an exact plan. It stands here so that naming it loads no planner.
DEFAULT_TIME_LIMIT = 10.0
