#pragma once

#include <kiln/attention.h>

#include <random>
#include <vector>

#include "reference/attention_layout.h"
#include "reference/attention_scales.h"
#include "reference/expression_inputs.h"
#include "reference/host_tensor.h"

namespace kiln::reference {

// As [rows, groups, width].
TensorView view_of(const DeviceBuffer& buffer, DLDataType dtype, const Strided& layout);

// All that an attention run reads, on the GPU. The tensors keep their addresses and shapes.
class AttentionInputs {
 public:
  AttentionInputs(const attention::Descriptor& descriptor, const AttentionWorkload& workload,
                  const Kernel& fill);

  // Draws every value anew. Whatever the requests do not own is left NaN.
  void install(const std::vector<Request>& requests, std::mt19937_64& random, CUstream stream);

  // After the first install. It lacks the outputs, and points into this object.
  [[nodiscard]] kiln_attention_args args() const;

  [[nodiscard]] const KvPool& pool() const { return pool_; }
  [[nodiscard]] const PlacedBatch& batch() const { return batch_; }

  // Of the pairs that the built-in mask leaves, the share that a mask expression leaves, by
  // sampling.
  [[nodiscard]] double unmasked_share() const;

  // Runs the reference's kernel into compact floats, and waits for the stream.
  void attend(const Kernel& kernel, float* out, float* lse, CUstream stream) const;

 private:
  struct Scale {
    UploadedTensor argument;
    std::vector<float> expanded;
    float typical = 1;
  };

  [[nodiscard]] TensorView pool_view(const PoolLayout& layout) const;
  [[nodiscard]] std::vector<FillRow> key_rows(const PoolLayout& layout) const;
  void install_indices(CUstream stream);
  void install_scale(Operand operand, Scale& scale, std::mt19937_64& random, CUstream stream);
  void install_masks(std::mt19937_64& random, CUstream stream);
  void install_elements(std::mt19937_64& random, CUstream stream);

  attention::Descriptor descriptor_;
  AttentionWorkload workload_;
  Kernel fill_;
  KvPool pool_;
  Strided q_layout_;
  CacheLayout cache_;
  DeviceBuffer q_, kv_;
  TensorView q_view_, k_view_, v_view_;

  PlacedBatch batch_;
  UploadedTensor q_starts_, kv_lens_, kv_starts_, block_table_;
  UploadedTensor page_starts_, page_ids_, last_page_lens_;
  UploadedTensor sinks_, alibi_slopes_, tree_mask_, selected_blocks_;
  Scale q_scale_, k_scale_, v_scale_;
  ExpressionInputs expression_inputs_;
};

}  // namespace kiln::reference
