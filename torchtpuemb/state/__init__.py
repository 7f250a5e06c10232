"""Moving tables and their slots in and out of a model."""
