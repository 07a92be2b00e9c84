"""Megatron's `.bin` and `.idx` files."""
