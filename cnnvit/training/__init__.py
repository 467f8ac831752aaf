"""The one training loop, and what surrounds it: devices, checkpoints, probes and evaluation."""
