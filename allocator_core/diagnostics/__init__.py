"""Where memory went: tracing, saved traces and the report."""
