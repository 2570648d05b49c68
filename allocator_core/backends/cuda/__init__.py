"""CUDA's libraries as users of any backend's `OpaqueFd` memory."""
