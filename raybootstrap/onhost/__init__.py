"""Code that is sent to the hosts. It takes JSON and gives JSON."""
