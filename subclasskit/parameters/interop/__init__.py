"""Annotations under the compiler and with other libraries. Each module adds hooks to the core."""
