# The start of each of dlpack.h's structures, as far as the type of the elements.
from libc.stdint cimport int32_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef struct DLTensor:
    void *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes

cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void *manager_ctx
    void *deleter
    uint64_t flags
    DLTensor dl_tensor

cdef DLTensor *_tensor_in(object capsule) except NULL
