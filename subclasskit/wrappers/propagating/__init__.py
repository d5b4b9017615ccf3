"""Propagating wrappers: a value, and companions of its shape that go through every operator."""
