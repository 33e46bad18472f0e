/* A model compiled by relay-sparse. Link with -lmodel -ltvm_runtime -ltvm_ffi, as Makefile does. */
#ifndef RELAY_SPARSE_MODEL_H
#define RELAY_SPARSE_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One instance: the model's state and working memory. One thread at a time may use it.
   Instances share the weights. */
typedef struct relay_sparse_model relay_sparse_model;

/* Elements in row-major order. An input that is aligned to 64 bytes is read with no copy. */
typedef struct {
  const void *data;
  const int64_t *shape;
  int64_t rank;
} relay_sparse_tensor;

enum {
  RELAY_SPARSE_BAD_INDEX = 1,
  RELAY_SPARSE_BAD_VALUE = 2, /* Such as an input of the wrong shape. */
  RELAY_SPARSE_OUT_OF_MEMORY = 3,
  RELAY_SPARSE_INTERRUPTED = 4, /* Only under Python. */
  RELAY_SPARSE_OTHER_ERROR = 5
};

typedef struct {
  int64_t code;
  char message[504];
} relay_sparse_error;

/* These two return 0, or else -1 and fill `error`, unless that is NULL. */
int relay_sparse_open(relay_sparse_model **model, relay_sparse_error *error);

/* `signature` is a position in relay_sparse_signatures. The call fills `outputs`, which point into
   the instance until its next run, and so cannot be that run's inputs without a copy.
   After a failure the instance is usable, with the state that it had before. */
int relay_sparse_run(relay_sparse_model *model, int64_t signature,
                     const relay_sparse_tensor *inputs, relay_sparse_tensor *outputs,
                     relay_sparse_error *error);

/* Restores the initial state. */
void relay_sparse_reset(relay_sparse_model *model);

void relay_sparse_close(relay_sparse_model *model);

/* An input or an output. An extent of -1 is open. */
typedef struct {
  const char *name;
  const char *signature_name;
  const char *dtype;
  size_t element_bytes;
  const int64_t *shape;
  int64_t rank;
} relay_sparse_port;

typedef struct {
  const char *key;
  int input_count;
  const relay_sparse_port *inputs;
  int output_count;
  const relay_sparse_port *outputs;
} relay_sparse_signature;

/* TABLES */

#ifdef __cplusplus
}
#endif

#endif
