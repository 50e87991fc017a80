"""`slurm`: the same as `sagemaker`, on the nodes of an allocation."""
