"""Brings a site's own scans and contours into a data set, and checks them."""
