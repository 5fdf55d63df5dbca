"""A leader's integer choices, read as on/off switches: their costs, limits, outputs and effects on rows."""
