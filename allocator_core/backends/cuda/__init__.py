"""CUDA as a second user of a backend's `OpaqueFd` memory. It is no backend, and runs no kernel."""
