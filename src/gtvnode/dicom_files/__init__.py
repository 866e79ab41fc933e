"""DICOM files to volumes and back."""
