"""The first job for some files, drafted from a sample of their rows."""
