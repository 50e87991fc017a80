"""Python environments that we build."""
