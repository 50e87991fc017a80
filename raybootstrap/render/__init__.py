"""Events and results, for terminals and for scripts."""
