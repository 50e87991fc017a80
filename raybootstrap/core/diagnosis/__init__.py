"""From a stuck job's stacks to the rank at fault."""
