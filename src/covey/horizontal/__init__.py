"""Training one model on rows that different sites hold."""
