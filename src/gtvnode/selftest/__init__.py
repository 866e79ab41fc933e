"""Checks that a site runs on its own machine: demo, commission and doctor."""
