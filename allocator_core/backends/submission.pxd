from allocator_core.regions.launch cimport check_regions, run_command
from allocator_core.regions.region cimport RegionSource, manager_of

cpdef submit(RegionSource backend, object command, list regions, list writes)
