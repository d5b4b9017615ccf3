"""Modes under the compiler and activation checkpointing. Each module adds hooks to `stack`."""
