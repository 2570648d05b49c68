# These are defined in waiting.pxd.
from allocator_core.system.waiting cimport enrol, fork_count
