"""Feature edits when the goals leave the model free.

`lagrangian` states the mathematics and turns any multipliers into a bound; with `goals`, `parabolas`,
`squares` and `proof` it is all that a reviewer must read. The other files only search for good multipliers.
"""
