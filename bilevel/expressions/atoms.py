"""The classes that cvxpy does not export, for other layers and for the rest of this one."""

from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression
from cvxpy.atoms.affine.broadcast_to import broadcast_to
from cvxpy.atoms.affine.concatenate import Concatenate
from cvxpy.atoms.affine.diag import diag_mat, diag_vec
from cvxpy.atoms.affine.hstack import Hstack
from cvxpy.atoms.affine.index import index, special_index
from cvxpy.atoms.affine.promote import Promote
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.affine.vstack import Vstack
from cvxpy.atoms.affine.wraps import Wrap, nonneg_wrap, nonpos_wrap, symmetric_wrap
from cvxpy.atoms.atom import Atom
from cvxpy.atoms.axis_atom import AxisAtom
from cvxpy.atoms.elementwise.elementwise import Elementwise
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.constraints import Equality, Inequality
from cvxpy.expressions.leaf import Leaf
from cvxpy.utilities.canonical import Canonical

__all__ = [
    "AffAtom",
    "Atom",
    "AxisAtom",
    "Canonical",
    "Concatenate",
    "DivExpression",
    "Elementwise",
    "Equality",
    "Hstack",
    "HuberAtom",
    "Inequality",
    "Leaf",
    "NegExpression",
    "Promote",
    "Vstack",
    "Wrap",
    "broadcast_to",
    "diag_mat",
    "diag_vec",
    "index",
    "nonneg_wrap",
    "nonpos_wrap",
    "special_index",
    "symmetric_wrap",
]
