"""Up, check and submit inside a job of SageMaker's or Slurm's, between hosts that have no SSH."""
