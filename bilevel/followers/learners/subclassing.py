"""What a subclass of a loss or a penalty may inherit."""

from collections.abc import Iterable

from bilevel.errors import ModelError


def reset_inherited(cls: type, functions: tuple[str, ...], descriptions: Iterable[str]) -> None:
    """Restore the default of each of `descriptions` that comes from a class whose `functions` are replaced.

    A cvxpy form or a printed formula is true only of the function beside which it was written.
    """

    def is_replaced(owner: type, name: str) -> bool:
        theirs = getattr(owner, name, None)
        is_defined = theirs is not None and not getattr(theirs, "__isabstractmethod__", False)
        return is_defined and theirs is not getattr(cls, name)

    for description in descriptions:
        owners = [parent for parent in cls.__mro__ if description in vars(parent)]
        if owners and any(is_replaced(owners[0], name) for name in functions):
            setattr(cls, description, vars(owners[-1])[description])


def mismatch(function: object) -> ModelError:
    """Return the error for a loss or a penalty whose two forms differ."""
    return ModelError(
        f"The cvxpy form of {type(function).__name__} differs from its NumPy form. "
        "Correct it, and run bl.testing.check_learner."
    )
