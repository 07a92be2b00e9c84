"""Steps on sequences of tokens: pack, crop, pad, bucket and labels."""
