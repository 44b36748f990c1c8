#pragma once

#include <kiln/attention.h>

#include <random>

#include "reference/host_tensor.h"
#include "reference/mla_batch.h"

namespace kiln::reference {

// An MLA run's inputs on the GPU, and the reference's answer to them.
class MlaInputs {
 public:
  MlaInputs(const mla::Descriptor& descriptor, const MlaWorkload& workload,
            const KernelLoader& load);

  static std::vector<KernelSpec> kernels(const mla::Descriptor& descriptor);

  [[nodiscard]] const KvPool& pool() const { return pool_; }
  [[nodiscard]] const MlaBatch& batch() const { return batch_; }

  // Everything that the requests do not own is left NaN.
  void install(const std::vector<Request>& requests, std::mt19937_64& random, CUstream stream);

  // After the first install. The outputs are left null.
  [[nodiscard]] kiln_mla_args args() const;

  // Writes compact floats for the tokens of batch().visible, and waits for the stream.
  void attend(float* out, float* lse, CUstream stream) const;

 private:
  [[nodiscard]] bool exact() const { return workload_.logits != "normal"; }
  [[nodiscard]] MlaCache cache() const;
  [[nodiscard]] TensorView view_of_part(const CachePart& part, DLDataType dtype, Index width) const;

  void upload_indices(CUstream stream);
  void fill_queries(std::mt19937_64& random, CUstream stream) const;
  void fill_cache(std::mt19937_64& random, CUstream stream);

  mla::Descriptor descriptor_;
  MlaWorkload workload_;
  KvPool pool_;
  std::vector<Kernel> kernels_;

  Strided q_latent_layout_;
  Strided q_rope_layout_;
  MlaCacheLayout cache_layout_;
  float cache_scale_ = 1;
  DeviceBuffer q_, cache_;
  TensorView q_latent_, q_rope_, kv_latent_, kv_rope_, group_scales_;
  UploadedTensor kv_scale_, q_starts_, kv_lens_, block_table_, indices_;

  MlaBatch batch_;
};

// Of queries, outputs or the LSE. `name` is that of a workload's layout.
Strided mla_token_layout(const std::string& name, Index tokens, Index heads, Index width);

TensorView mla_token_view(const DeviceBuffer& buffer, ElementType element, const Strided& layout);

}  // namespace kiln::reference
