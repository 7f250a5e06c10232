"""The back end of any device that has torch's operations: gathers, segment sums and row scatters."""
