"""The methods, strongest first: `"auto"` takes the first that applies and suits the problem."""

from bilevel.methods import closed_form, convex, decomposition, discrete
from bilevel.methods.base import Method
from bilevel.methods.exact import big_m, global_
from bilevel.methods.local import gradient, scp
from bilevel.methods.local.domain import inside_domains
from bilevel.methods.local.handwritten import seeing_svms
from bilevel.methods.local.optimism import breaking_ties

_SCP = breaking_ties(inside_domains(scp.METHOD))

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        closed_form.METHOD,
        convex.METHOD,
        discrete.METHOD,
        global_.METHOD,
        seeing_svms(decomposition.METHOD, _SCP),
        seeing_svms(_SCP, _SCP),
        big_m.METHOD,
        breaking_ties(inside_domains(gradient.METHOD)),
    )
}
