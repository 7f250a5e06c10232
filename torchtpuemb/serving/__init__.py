"""Copies of a trained model that run without this library."""
