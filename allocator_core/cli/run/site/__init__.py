"""A folder that `run` puts on its children's PYTHONPATH, so it holds only `sitecustomize`."""
