"""How commands reach hosts."""
