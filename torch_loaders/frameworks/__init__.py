"""Handing items over to numpy, torch, accelerate and JAX."""
