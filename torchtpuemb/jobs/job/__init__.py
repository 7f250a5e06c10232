"""What a job declares: its checks and defaults, its features, and the model that it describes."""
