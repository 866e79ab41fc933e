"""The network side: listener, study assembly, worker and delivery."""
