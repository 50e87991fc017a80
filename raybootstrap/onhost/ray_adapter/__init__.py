"""All that depends on how Ray works inside."""
