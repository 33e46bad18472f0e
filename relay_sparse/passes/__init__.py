"""Graph rewrites, one per file; `pipeline` lists their order."""
