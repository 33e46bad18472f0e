/* Runs the model's first signature once, and prints the start of each output.

     ./example [FILE...]

   Each file holds the raw elements of one input, as NumPy's `tofile` writes them. Its size sets the
   input's first open extent; any others are 1. An input without a file is zeros. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "model.h"

enum { SHOWN_ELEMENTS = 8 };

static void fail(const char *subject, const char *problem) {
  fprintf(stderr, "error: %s: %s\n", subject, problem);
  exit(1);
}

static void *zeros(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) fail("calloc", "out of memory");
  return memory;
}

static relay_sparse_tensor make_input(const relay_sparse_port *port, const char *path) {
  int64_t *shape = zeros(port->rank, sizeof(int64_t)), *open_extent = NULL;
  size_t bytes = port->element_bytes;
  for (int64_t axis = port->rank - 1; axis >= 0; axis--) {
    if (port->shape[axis] < 0) open_extent = &shape[axis];
    shape[axis] = port->shape[axis] < 0 ? 1 : port->shape[axis];
    bytes *= shape[axis];
  }
  FILE *file = path ? fopen(path, "rb") : NULL;
  struct stat status;
  if (path && (!file || fstat(fileno(file), &status))) fail(path, "cannot be read");
  if (file && open_extent && bytes) {
    *open_extent = status.st_size / bytes;
    bytes *= *open_extent;
  }
  void *data = zeros(bytes, 1);
  if (file && ((size_t)status.st_size != bytes || fread(data, 1, bytes, file) != bytes))
    fail(path, "its size does not fit the input");
  if (file) fclose(file);
  return (relay_sparse_tensor){data, shape, port->rank};
}

static void print_element(const char *dtype, const void *data, int64_t at) {
  if (!strcmp(dtype, "float32")) printf(" %.7g", ((const float *)data)[at]);
  else if (!strcmp(dtype, "float64")) printf(" %.15g", ((const double *)data)[at]);
  else if (!strcmp(dtype, "int8")) printf(" %d", ((const int8_t *)data)[at]);
  else if (!strcmp(dtype, "int16")) printf(" %d", ((const int16_t *)data)[at]);
  else if (!strcmp(dtype, "int32")) printf(" %d", ((const int32_t *)data)[at]);
  else if (!strcmp(dtype, "int64")) printf(" %lld", (long long)((const int64_t *)data)[at]);
  else if (!strcmp(dtype, "uint8") || !strcmp(dtype, "bool"))
    printf(" %d", ((const uint8_t *)data)[at]);
  else printf(" ?");
}

static void print_output(const relay_sparse_port *port, const relay_sparse_tensor *tensor) {
  int64_t count = 1;
  printf("%s %s[", port->name, port->dtype);
  for (int64_t axis = 0; axis < tensor->rank; axis++) {
    printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    count *= tensor->shape[axis];
  }
  printf("]:");
  for (int64_t at = 0; at < count && at < SHOWN_ELEMENTS; at++)
    print_element(port->dtype, tensor->data, at);
  printf("%s\n", count > SHOWN_ELEMENTS ? " ..." : "");
}

int main(int argc, char **argv) {
  /* By itself, TVM's runtime pins its threads to cores, and lets idle ones spin for long. */
  setenv("TVM_BIND_THREADS", "0", 0);
  setenv("TVM_THREAD_POOL_SPIN_COUNT", "200", 0);

  const relay_sparse_signature *signature = &relay_sparse_signatures[0];
  if (argc - 1 > signature->input_count) fail(argv[0], "more files than the model has inputs");
  relay_sparse_tensor *inputs = zeros(signature->input_count, sizeof *inputs);
  relay_sparse_tensor *outputs = zeros(signature->output_count, sizeof *outputs);
  for (int i = 0; i < signature->input_count; i++)
    inputs[i] = make_input(&signature->inputs[i], i + 1 < argc ? argv[i + 1] : NULL);

  relay_sparse_model *model;
  relay_sparse_error error;
  int failed = relay_sparse_open(&model, &error) ||
               relay_sparse_run(model, 0, inputs, outputs, &error);
  if (failed) fprintf(stderr, "error %d: %s\n", (int)error.code, error.message);
  for (int i = 0; i < signature->output_count && !failed; i++)
    print_output(&signature->outputs[i], &outputs[i]);

  relay_sparse_close(model);
  for (int i = 0; i < signature->input_count; i++) {
    free((void *)inputs[i].data);
    free((void *)inputs[i].shape);
  }
  free(inputs);
  free(outputs);
  return failed;
}
