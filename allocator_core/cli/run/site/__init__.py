"""A folder that `run` puts on PYTHONPATH, so it holds only `sitecustomize`."""
