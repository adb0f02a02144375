"""Finds out, by their values, what a model's experts and blocks compute. The result is a plan; no model changes."""
