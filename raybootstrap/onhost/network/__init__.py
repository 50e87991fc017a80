"""Tests the paths between hosts, and sends files along them."""
