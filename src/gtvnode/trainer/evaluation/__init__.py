"""Scores models and thresholds against reference masks, and reports the result."""
