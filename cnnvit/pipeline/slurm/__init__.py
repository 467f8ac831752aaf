"""`cnnvit run --slurm`: the same steps as on one machine, as jobs of a Slurm cluster."""
