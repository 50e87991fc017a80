"""What the commands do, as lists of steps. Actions emit events and never print."""
