"""The methods, strongest first: `"auto"` takes the first that applies and suits the problem."""

from bilevel.methods import closed_form, convex, decomposition, discrete
from bilevel.methods.base import Method
from bilevel.methods.exact import big_m, global_
from bilevel.methods.handwritten import seeing_learners
from bilevel.methods.local import gradient, scp
from bilevel.methods.local.domain import inside_domains
from bilevel.methods.local.optimism import breaking_ties

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        seeing_learners(closed_form.METHOD, proves=True),
        convex.METHOD,
        seeing_learners(discrete.METHOD, proves=True),
        global_.METHOD,
        seeing_learners(decomposition.METHOD),
        seeing_learners(breaking_ties(inside_domains(scp.METHOD))),
        big_m.METHOD,
        seeing_learners(breaking_ties(inside_domains(gradient.METHOD))),
    )
}
