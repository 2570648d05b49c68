"""How the host and the device take turns on each kind of memory."""
