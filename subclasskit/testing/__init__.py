"""A conformance checker for any tensor subclass."""

from .checker import check, check_suite
from .reports import Report

__all__ = ["Report", "check", "check_suite"]
