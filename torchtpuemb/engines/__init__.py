"""The device's share of the work: gathers, sums and row updates, and the exchange between shards."""
