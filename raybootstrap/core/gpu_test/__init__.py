"""Tests each GPU by itself, and judges the results."""
