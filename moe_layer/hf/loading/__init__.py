"""Builds transformers models from checkpoints."""
