"""Where this process stands in a distributed job, and pipeline stages."""
