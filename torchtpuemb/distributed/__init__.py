"""What passes between the shards of a table: messages between hosts, and rows between devices."""
