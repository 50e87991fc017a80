"""Frozen types that every layer of the control side shares."""
