"""Modes under the compiler and activation checkpointing."""
