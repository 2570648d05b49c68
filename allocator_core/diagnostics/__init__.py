"""Where memory went: tracing, saved traces and the report."""

MISSING_EXTRA = "the report needs matplotlib. Install allocator-core with its 'report' extra."
