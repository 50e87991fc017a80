"""`--checkpoints`: a folder that follows its job from host to host."""
