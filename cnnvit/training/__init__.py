"""The one training loop, and what surrounds it: devices, checkpoints and probes."""
