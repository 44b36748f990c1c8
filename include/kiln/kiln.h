/* Kiln: inference kernels, compiled for one deployment and kept in a cache.
 *
 * Creating is slow and running is free: kiln_op_create finds, compiles and loads every kernel that
 * an operation can need, and the run calls only enqueue work on the caller's stream. */
#ifndef KILN_KILN_H
#define KILN_KILN_H

#include <kiln/attention.h>
#include <kiln/core.h>
#include <kiln/delta_rule.h>
#include <kiln/gemm.h>
#include <kiln/mamba.h>
#include <kiln/moe.h>
#include <kiln/placement.h>
#include <kiln/residual.h>
#include <kiln/row_gather.h>
#include <kiln/short_conv.h>
#include <kiln/sparse.h>

#endif
