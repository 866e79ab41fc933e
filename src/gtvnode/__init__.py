"""A DICOM node that outlines head-and-neck gross tumour volumes on FDG PET/CT."""

__version__ = "0.1.0"
