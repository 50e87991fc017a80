"""Watches a host's hardware from `up` to `down`, and keeps work off cordoned hosts."""
