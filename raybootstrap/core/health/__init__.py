"""Judges a host's health from its samples, and decides on cordons."""
