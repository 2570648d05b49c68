"""Caches a plugin's memory. It knows bytes, and no region, array or device."""
