# What a channel's processes share, apart from the frames. ring.py has the rules.

cdef enum:
    MOST_HELD = 64
    # Between two of the writer's looks, a reader can meet 64 frames that it holds, 64 that are
    # unread and 64 that were borrowed.
    RETIRED_LOG = 256
    MOST_BUFFERS = 65536
    MOST_NOTE_BYTES = 262144

cdef enum State:
    AWAKE
    WATCHED  # by its owner's `select`, which should wake only for good reason
    ASLEEP

cdef enum Ending:
    OPEN, FINISHED, FAILED

cdef enum Goal:
    NEXT, DRAINED, JOINED

cdef struct Presence:
    long long state
    long long core  # where the party last ran: a hint, which correctness never rests on
    long long[14] gap  # keeps these off the cache lines that change with every frame

cdef struct Record:  # one frame, in one cache line
    long long number  # from 1, or 0 while the rest mustn't be trusted
    long long buffer, timestamp
    long long info_serial  # equal for frames that have the same description
    long long description_size, meta_size
    long long frees  # `Board.frees`, which spares a busy reader another cache line
    long long gap

cdef struct Notes:  # a record's text
    char[262144] description, meta  # MOST_NOTE_BYTES

# The writer's. Its file is sparse, so only what has been written takes memory.
cdef struct Board:
    Presence presence
    long long published, ending
    long long frees  # rises after each entry of `buffers` that is cleared
    long long is_starved  # its last look found no slot, or frames that it waits to see read
    long long[12] gap
    Record[64] records  # frame n is at n % slots
    long long[65536] buffers  # MOST_BUFFERS: the id of each that exists, at id % MOST_BUFFERS
    Notes[1] notes  # one for each slot

# A reader's.
cdef struct ReaderPage:
    Presence presence
    long long cursor  # the last frame that it took
    long long ending
    long long retired_count
    unsigned long long holding  # a bit for each entry of `held` that counts
    long long[64] held  # MOST_HELD: frames' numbers
    long long heard  # the last announcement that it has read
    long long[256] retired  # RETIRED_LOG: the frames whose buffers may never be reused
