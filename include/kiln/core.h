/* Runtimes, operations, errors and the rules that every family's run call shares.
 *
 * Every function is thread-safe. None aborts, throws or writes to stdout. A struct that starts with
 * `size` may grow in later releases: zero it, then set `size` to its sizeof. */
#ifndef KILN_CORE_H
#define KILN_CORE_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define KILN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Values are only ever appended. */
typedef enum kiln_status {
  KILN_OK = 0,
  KILN_INVALID_ARGUMENT = 1, /* a descriptor, option, tensor or workspace is wrong */
  KILN_UNSUPPORTED = 2,      /* well-formed, but Kiln has no kernel for it on this GPU */
  KILN_CACHE_MISS = 3,       /* the policy forbids compiling and the cache lacks a kernel */
  KILN_COMPILE_FAILED = 4,   /* NVRTC is missing or rejected a kernel */
  KILN_NO_DEVICE = 5,        /* no CUDA driver, or no such GPU */
  KILN_CUDA_ERROR = 6,       /* the driver refused a call */
  KILN_OUT_OF_MEMORY = 7,
  KILN_INTERNAL_ERROR = 8,
  KILN_INTERRUPTED = 9 /* the runtime's should_stop asked for it */
} kiln_status;

/* What kiln_op_create may do when the cache lacks something. */
typedef enum kiln_policy {
  KILN_POLICY_COMPILE = 0,    /* compile the recorded winner, or else the best guess */
  KILN_POLICY_CACHE_ONLY = 1, /* never compile: fail with KILN_CACHE_MISS */
  KILN_POLICY_TUNE = 2        /* first tune the buckets that have no record, within the budget */
} kiln_policy;

typedef enum kiln_log_level {
  KILN_LOG_DEBUG = 0,
  KILN_LOG_INFO = 1,
  KILN_LOG_WARNING = 2,
  KILN_LOG_ERROR = 3
} kiln_log_level;

typedef struct kiln_runtime kiln_runtime;
typedef struct kiln_op kiln_op;

typedef struct kiln_runtime_options {
  size_t size;
  const char* cache_path; /* NULL: $KILN_CACHE, else the XDG cache folder */
  kiln_policy policy;
  int32_t disable_dependent_launch; /* nonzero: each kernel starts after the last has ended */
  double tune_budget_s;             /* per operation, under KILN_POLICY_TUNE; 0: 60 seconds */
  /* Read-only caches, searched in order after cache_path; a NULL ends the list. NULL: those in
   * $KILN_CACHE_LAYERS, which colons separate. */
  const char* const* cache_layers;
  /* A compile evicts the least recently used binaries to keep cache_path within this size.
   * 0: $KILN_CACHE_MAX_BYTES, else no cap. */
  int64_t cache_max_bytes;
  /* A JSON Lines file for `kiln prewarm`, which gains each new descriptor that kiln_op_create is
   * given, unless that is malformed or unsupported. NULL: $KILN_RECORD, else none. */
  const char* record_path;
  /* Optional. While kiln_op_create tunes or compiles, its thread calls this many times a second.
   * Nonzero ends that create with KILN_INTERRUPTED, once the compiles under way are done. Finished
   * kernels and buckets stay in the cache. It must not call Kiln. */
  int (*should_stop)(void* user);
  void* should_stop_user;
} kiln_runtime_options;

/* The largest batch that a workspace must serve. */
typedef struct kiln_limits {
  size_t size;
  int64_t max_tokens;   /* rows of `q` or `x`, padding included */
  int64_t max_requests; /* of a ragged batch; 0: as many as max_tokens */
} kiln_limits;

/* "MAJOR.MINOR.PATCH", in static storage. */
KILN_API const char* kiln_version(void);

/* Why this thread's latest failed call failed, and the remedy. Never NULL. The text is valid until
 * this thread's next failed call. */
KILN_API const char* kiln_last_error(void);

/* Sends the process's Kiln messages of `min_level` and above to `callback`, one at a time, from any
 * thread. The callback must not call Kiln. NULL restores the default: warnings go to stderr. */
typedef void (*kiln_log_callback)(void* user, kiln_log_level level, const char* message);
KILN_API void kiln_set_log_callback(kiln_log_callback callback, void* user,
                                    kiln_log_level min_level);

/* Opens the cache; `options` may be NULL. It does not touch CUDA. A cache that cannot be read or
 * written costs a warning and compiles, never a failed call. */
KILN_API kiln_status kiln_runtime_create(const kiln_runtime_options* options,
                                         kiln_runtime** runtime);

/* NULL is harmless. Operations created from the runtime stay valid. */
KILN_API void kiln_runtime_destroy(kiln_runtime* runtime);

/* Says whether kiln_op_create would accept `descriptor` on a GPU of architecture `arch`, such as
 * "sm_90a" or "sm_80": KILN_OK, or else the status and message that it would give. It needs no
 * driver or cache, and compiles nothing. NULL names the architecture of GPU 0. */
KILN_API kiln_status kiln_op_supported(const char* descriptor, const char* arch);

/* Makes the operation that the JSON `descriptor` describes ready on GPU `device`, for every batch
 * size. It loads into the thread's current CUDA context if that is on `device`, else into the
 * device's primary context, and leaves the current context as it was. */
KILN_API kiln_status kiln_op_create(kiln_runtime* runtime, const char* descriptor, int32_t device,
                                    kiln_op** op);

/* The workspace that serves every batch within `limits`. */
KILN_API kiln_status kiln_op_workspace_size(const kiln_op* op, const kiln_limits* limits,
                                            size_t* bytes);

/* Each family's header declares its kiln_<op>_run, which enqueues the operation on `stream`, a
 * CUstream or cudaStream_t of the operation's context. A run does not allocate, synchronise or
 * compile, so a CUDA graph may capture it and replay with other lengths, pages and routing. The
 * workspace is device memory aligned to 256 bytes and may hold anything. Runs of one operation may
 * overlap if their workspaces differ.
 *
 * Tensors live on the operation's GPU. Those that hold vectors have a contiguous last axis, and
 * their address and other strides are multiples of 16 bytes. Any such positive stride will do;
 * that of an axis of size 1 is ignored. The DLTensor structs are read only during the call. A
 * tensor that the descriptor does not call for must be NULL. */

/* NULL is harmless. The operation's runs must have ended, and its graphs must not be launched
 * again. Its context must not have been destroyed or reset, except by the process's exit. */
KILN_API void kiln_op_destroy(kiln_op* op);

#ifdef __cplusplus
}
#endif

#endif
