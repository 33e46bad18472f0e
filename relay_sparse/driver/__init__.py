"""From a model to a library: building, the cache and export."""
