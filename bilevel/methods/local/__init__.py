"""Methods that descend from a start: they find a good point and prove nothing."""
