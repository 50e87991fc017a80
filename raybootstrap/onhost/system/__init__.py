"""Files, processes and limits."""
