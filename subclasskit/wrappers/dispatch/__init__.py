"""How an operator on a wrapper finds what handles it."""
