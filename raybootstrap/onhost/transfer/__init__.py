"""The one way that files move: to a host, from one, and between two. The control machine runs this code too."""
