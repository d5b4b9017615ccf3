"""Physical units that propagate through operators and gradients, and reject metres plus seconds.

A transparent wrapper hands its fields on to every result, which is right for a sum and wrong for a
product. `dispatch` sees each operator first, those of backward included, and works out the unit.
A plain tensor or a number is a pure number, so adding one to a length is an error too.

An operator that is not listed here raises, unless its operands are pure numbers: add it to its
group. Units are powers of kg, m and s, with no conversion from others. An optimizer subtracts a
gradient from its parameter, which is rightly rejected, so keep trained parameters plain.
"""

import torch

import subclasskit as sk

KEEP_THE_UNIT = {"abs", "neg", "sum", "cumsum", "mean", "std", "amax", "amin", "index", "clone"}
KEEP_THE_UNIT |= {"_to_copy", "_unsafe_view", "_local_scalar_dense", "new_empty_strided"}
KEEP_THE_UNIT |= {"zero", "zeros_like", "empty_like", "select_backward", "slice_backward"}
KEEP_THE_UNIT |= {"t", "transpose", "squeeze", "unsqueeze"}  # in place, when they are not views
COMPARE = {"eq", "ne", "lt", "le", "gt", "ge"}
NEED_ONE_UNIT = {"add", "sub", "rsub", "maximum", "minimum", "cat", "stack", "copy", *COMPARE}
# The power to which each operand's unit is raised.
POWERS = {"div": (1, -1), "sqrt": (0.5,), "rsqrt": (-0.5,), "reciprocal": (-1,), "ones_like": (0,)}
POWERS |= dict.fromkeys(["mul", "dot", "mv", "mm", "bmm"], (1, 1))


class UnitError(ValueError):
    pass


@sk.tensor
class Quantity:
    magnitude: torch.Tensor
    kg: float = 0
    m: float = 0
    s: float = 0

    @classmethod
    def dispatch(cls, op, args, kwargs):
        """NotImplemented runs the operator as usual, and its result keeps the unit."""
        present = [unit_of(t) for t in sk.tensors_in(args, kwargs) if any(unit_of(t))]
        if not present or op.is_view:
            return NotImplemented
        spelling = op.overloadpacket.__name__
        name = None if "out" in kwargs else spelling.removesuffix("_")
        if name in KEEP_THE_UNIT:
            return NotImplemented
        units = [unit_of(x) for x in (args[0] if name in ("cat", "stack") else args[:2])]
        call = f"{op} of {' and '.join(map(spelled, units))}"
        if name in NEED_ONE_UNIT:
            if len(set(units)) > 1:
                raise UnitError(f"{call}: the units must be the same.")
            return op(*map(magnitude_of, args)) if name in COMPARE else NotImplemented

        by_a_number = name == "pow" and not torch.is_tensor(args[1])
        powers = (args[1], 0) if by_a_number else POWERS.get(name)
        if powers is None or kwargs.get("rounding_mode"):
            raise UnitError(
                f"{op} of {spelled(present[0])} has no known unit. Divide it out first."
            )
        unit = tuple(sum(p * u[i] for p, u in zip(powers, units, strict=True)) for i in range(3))
        if spelling.endswith("_") and unit != units[0]:
            raise UnitError(f"{call} would change the unit in place.")
        out = op(*map(magnitude_of, args), **kwargs)
        return cls(out, *unit) if any(unit) else out


def unit_of(value):
    return (value.kg, value.m, value.s) if isinstance(value, Quantity) else (0, 0, 0)


def magnitude_of(value):
    return value.magnitude if isinstance(value, Quantity) else value


def spelled(unit):
    parts = [f"{name}^{p:g}" for name, p in zip(("kg", "m", "s"), unit, strict=True) if p]
    return " ".join(part.removesuffix("^1") for part in parts) or "a pure number"


def pendulum(mass, length, gravity, offset):
    """The period, and for a small offset the energy and the force that pulls back."""
    period = 2 * torch.pi * (length / gravity).sqrt()
    energy = (mass * gravity * length * (1 - (offset / length).cos())).sum()
    (slope,) = torch.autograd.grad(energy, offset)
    return {"period": period, "energy": energy, "force": -slope}


def main():
    numbers = [torch.tensor(value) for value in (2.0, 1.5, 9.81, 0.1)]
    mass, length = Quantity(numbers[0], kg=1), Quantity(numbers[1], m=1)
    gravity, offset = Quantity(numbers[2], m=1, s=-2), Quantity(numbers[3], m=1)
    results = pendulum(mass, length, gravity, offset.requires_grad_())
    plain = pendulum(*numbers[:3], numbers[3].requires_grad_())
    for name, result in results.items():
        print(f"{name:8}{result.item():8.4f} {spelled(unit_of(result))}")
        torch.testing.assert_close(result.magnitude, plain[name])
    assert [unit_of(result) for result in results.values()] == [(0, 0, 1), (1, 2, -2), (1, 1, -2)]
    print("The magnitudes match plain torch.")

    for mistake in (lambda: length + results["period"], lambda: length > 1, length.cos):
        try:
            mistake()
        except UnitError as error:
            print("UnitError:", error)
        else:
            raise AssertionError("a mistake was let through")


if __name__ == "__main__":
    main()
