from posix.signal cimport sigset_t

cdef extern from "<linux/futex.h>":
    int FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE

cdef extern from "<sys/syscall.h>":
    long SYS_futex, SYS_gettid, SYS_tgkill

cdef extern from "<unistd.h>":
    long syscall(long number, ...) noexcept nogil

cdef extern from "<sched.h>":
    int sched_yield() noexcept nogil

cdef extern from "<pthread.h>":
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t *thread, void *attributes, void *(*start)(void *) noexcept nogil, void *argument) noexcept nogil
    int pthread_detach(pthread_t thread) noexcept nogil
    pthread_t pthread_self() noexcept nogil
    int pthread_atfork(void (*before)() noexcept nogil, void (*parent)() noexcept nogil, void (*child)() noexcept nogil) noexcept nogil

cdef extern from "<signal.h>":
    int pthread_sigmask(int how, const sigset_t *signals, sigset_t *before) noexcept nogil
