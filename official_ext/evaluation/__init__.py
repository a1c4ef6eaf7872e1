"""Metrics, matching, thresholds and confidence intervals."""
