"""`shell`: a terminal or a command on this host, over the agent's own stream."""
