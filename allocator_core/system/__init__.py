"""The kernel and the interpreter: mappings, memfds, locks, waits, forks and exit."""
