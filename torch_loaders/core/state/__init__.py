"""Where a pass stands: delivering items, counting them, and the saved state."""
