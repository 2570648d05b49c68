"""The order of a backend's commands, and when a block may be used again."""
