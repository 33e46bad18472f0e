"""The command, and what inspects, times, debugs and checks a model."""
