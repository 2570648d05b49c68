"""Memory that someone else owns."""
