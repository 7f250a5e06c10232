"""The map from 64-bit keys to rows. It lives on the host, so devices see only rows."""
