# The compiler's builtins, which take a word of any width.
cdef extern from *:
    int RELAXED "__ATOMIC_RELAXED"
    int ACQUIRE "__ATOMIC_ACQUIRE"
    int RELEASE "__ATOMIC_RELEASE"
    int ACQUIRE_RELEASE "__ATOMIC_ACQ_REL"
    int SEQUENTIAL "__ATOMIC_SEQ_CST"
    long long load "__atomic_load_n" (void *word, int order) noexcept nogil
    void store "__atomic_store_n" (void *word, long long value, int order) noexcept nogil
    long long add "__atomic_add_fetch" (void *word, long long value, int order) noexcept nogil
    long long exchange "__atomic_exchange_n" (void *word, long long value, int order) noexcept nogil
    bint replace "__sync_bool_compare_and_swap" (void *word, long long old, long long new) noexcept nogil
    void fence "__atomic_thread_fence" (int order) noexcept nogil

# For a field that some thread reads without a lock. Every access to it is sequentially consistent.
# Clang refuses Cython's conversions between these and Python's integers, so cast first.
cdef extern from "<stdatomic.h>":
    ctypedef bint Flag "atomic_int"
    ctypedef long long Count "atomic_llong"
    long long increase "atomic_fetch_add" (Count *count, long long more) noexcept nogil
    bint exchange_count "atomic_compare_exchange_weak" (Count *count, long long *old, long long new) noexcept nogil
