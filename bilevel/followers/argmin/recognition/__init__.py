"""Read a follower of the form Σ sᵢ ℓ(xᵢ·w + b, yᵢ) + penalty from its expression, as a `Learner`.

Each step is an identity, so the learner has the same minimisers at every leader point at which it has any.
`slacks` removes the constraints, `terms` splits the objective, `rows` finds X in each term, `losses` names
the loss, and `learner` puts them together.
"""

from bilevel.followers.argmin.recognition.learner import WrittenLearner, read_learner
from bilevel.followers.argmin.recognition.response import WrittenResponse

__all__ = ["WrittenLearner", "WrittenResponse", "read_learner"]
