"""The exceptions and the warning of the package."""


class SubclassError(RuntimeError):
    """The base of every error that subclasskit raises.

    It is not a `TypeError`, which Python would replace by "unsupported operand" inside `a + b`.
    """


class DefinitionError(SubclassError):
    """A class, rule or mode cannot be defined as written."""


class ArgumentError(SubclassError, ValueError):
    """A call was given something it cannot work with."""


class DispatchError(SubclassError):
    """An operator cannot run on these operands without giving a wrong result."""


class SubclassWarning(UserWarning):
    """Something that is legal, but surely not what was meant."""
