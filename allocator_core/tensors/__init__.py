"""Shapes and types on top of regions, memory groups and offset planning."""
