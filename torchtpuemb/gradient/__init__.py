"""A table's gradient, which holds only the rows that were looked up."""
