"""Makes the benchmark models that nobody publishes as .tflite files. `models.fetch` runs it."""
