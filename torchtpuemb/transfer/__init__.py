"""Rows of tables and of their slots, in and out of a model."""
