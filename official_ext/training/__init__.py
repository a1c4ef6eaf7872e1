"""The one trainer on Orbit, the run directory, checkpoints and stopping."""
