"""What `--checkpoints` decides. An entry is a name in that folder, and a part is what one host wrote of it."""
