"""`mix`: an endless interleaving of sources by weight."""
