# The memory that a writer shares with one group of readers. mailbox.py has the rules.

cdef enum:
    ENTRIES = 128
    MEMBERS = 64  # They count from 1.
    NOTE_BYTES = 262144

# An entry's state is one word: its frame's number, a count of deaths, marks, and its holder.
cdef enum:
    NUMBER_SHIFT = 16
    DEATHS = 0x3000  # of members that held the frame
    ONE_DEATH = 0x1000
    MOST_DEATHS = 0x3000  # The frame is then given to no other member.
    RETIRED = 0x100  # Someone may go on reading the buffer, so it must never be reused.
    FORWARDED = 0x200  # Readers of another channel have the frame too.
    EXEMPT = 0x400  # The frame is held, and takes no slot.
    DONE = 0x800  # Its holder has read on to the stream's end, so it goes to no other member.
    PASSED = 0x4000  # The loop that got it has gone on, so `drain` doesn't wait for it.
    LOOPED = 0x8000  # Perhaps only a waiting loop holds it, so after a stall it takes no slot.
    HOLDER = 0xFF  # a member's index, or one of the next two
    NOBODY = 0
    OFFERED = 0xFF

cdef enum:  # how the writer or a member has ended
    OPEN, FINISHED, FAILED

cdef struct Entry:  # one frame, in one cache line
    long long state
    long long buffer, timestamp, missed
    long long meta_size, description_size
    long long is_foreign  # Its memory isn't the writer's own, and its owner is waiting for it.
    long long gap

cdef struct Notes:  # an entry's meta, and then its description
    char[2 * NOTE_BYTES] text

# The file is sparse, so only what has been written takes memory.
cdef struct Page:
    # The writer's words.
    long long used  # No entry from this one on has a frame.
    long long ending, is_writer_listening
    long long[13] gap
    # Each member's own.
    char[2 * MEMBERS] is_listening, endings
    Entry[ENTRIES] entries
    Notes[ENTRIES] notes
