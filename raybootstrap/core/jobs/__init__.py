"""A job's records, states and messages, and the decisions about it."""
