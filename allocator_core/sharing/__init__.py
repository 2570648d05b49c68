"""Tensors between processes: one at a time, through a channel, or pickled."""
