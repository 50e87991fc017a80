"""How a host is asked to run one of our functions."""
