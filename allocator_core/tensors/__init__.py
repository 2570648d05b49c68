"""Shapes and types on top of regions, and memory groups."""
