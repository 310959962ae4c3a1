"""What both frontends share: checks, defaults, shape rules and error texts. Imports no framework."""
