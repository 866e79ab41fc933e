"""Learns from the structure sets that planners send back: how good our contours were, and better ones."""
