"""Memory regions: their maps, their coherence and the launches on them."""
