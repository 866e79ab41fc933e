"""Volumes in, lesions out. Knows no DICOM, database or network."""
