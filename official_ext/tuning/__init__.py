"""Sweeps: each trial is an ordinary run."""
