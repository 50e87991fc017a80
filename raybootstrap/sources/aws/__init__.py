"""Hosts that AWS lists. Only read-only calls are made, and boto3 is imported only here."""
