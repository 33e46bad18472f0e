"""Loading and running compiled models. Nothing here needs TVM's compiler."""
