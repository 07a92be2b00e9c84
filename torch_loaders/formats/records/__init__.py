"""codewithgpu's record folders."""
