"""Wrappers whose `materialize` gives their value."""
