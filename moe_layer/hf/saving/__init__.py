"""Writes a model with packed experts as one checkpoint, and counts them among its weights."""
