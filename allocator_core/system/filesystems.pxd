cdef extern from "<sys/vfs.h>":
    struct FilesystemStatus "statfs":
        long f_type
    int fstatfs(int descriptor, FilesystemStatus *status)
