"""Inventories, from files and from AWS."""
