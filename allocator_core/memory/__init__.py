"""Regions, the pool and host mappings. Nothing here knows a device API."""
