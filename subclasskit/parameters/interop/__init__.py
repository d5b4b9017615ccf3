"""Annotations under the compiler and on other libraries' tensor classes."""
