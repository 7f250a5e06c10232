"""The host's share of a lookup: ids are checked, de-duplicated, split by shard and padded."""
