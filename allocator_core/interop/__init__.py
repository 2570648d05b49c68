"""Runs code that was written for NumPy, pyopencl or Dask on a backend's memory."""
