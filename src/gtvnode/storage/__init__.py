"""Job tables, the file spool, data sets and the model registry."""
