"""`adapt`: sufficient statistics, cross-validation and hyperparameter selection."""
