"""The tolerances of solving and checking. All are relative, or apply to a scaled program."""

#: What a convex solver is asked for. Its answer must pass a check by refit at 1e-6 in other units.
ACCURACY = 1e-10

#: The second try: on curved cones, rounding can put `ACCURACY` out of reach.
REDUCED_ACCURACY = 1e-8

#: A first-order solver (OSQP, SCS) or a simplex method gains little by being asked for more.
FIRST_ORDER_ACCURACY = 1e-9

#: Evidence counts if it is exact for data that differ, entry by entry, by at most this share.
#: It leaves room for the rounding of sums with thousands of terms.
BACKWARD_ERROR = 1e-12

#: The same for a dual point on the boundary of a curved cone, which a linear correction would leave.
CURVED_BACKWARD_ERROR = 1e-9

#: A value and its bound that agree this closely need no further solve. It is a hundredth of the default gap.
CLOSED_GAP = 1e-8
