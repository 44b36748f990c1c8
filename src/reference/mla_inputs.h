#pragma once

#include <kiln/attention.h>

#include <optional>
#include <random>

#include "reference/host_tensor.h"
#include "reference/mla_angles.h"
#include "reference/mla_cache.h"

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
  void upload_indices(CUstream stream);
  void fill_queries(std::mt19937_64& random, CUstream stream) const;
  void fill_caches(std::mt19937_64& random, CUstream stream);
  void draw_sinks(std::mt19937_64& random, CUstream stream);
  [[nodiscard]] DeviceBuffer norm_factors(Index tokens, CUstream stream) const;

  mla::Descriptor descriptor_;
  MlaWorkload workload_;
  KvPool pool_;
  std::vector<Kernel> kernels_;

  Strided q_latent_layout_;
  Strided q_rope_layout_;
  DeviceBuffer q_;
  TensorView q_latent_, q_rope_;
  MlaCacheTensors cache_;
  std::optional<MlaCacheTensors> extra_;
  UploadedTensor kv_scale_, q_starts_, kv_lens_, block_table_, indices_;
  UploadedTensor sinks_, top_k_lens_, extra_indices_;
  MlaAngles angles_;
  std::vector<float> token_angles_;

  MlaBatch batch_;
};

// Of queries, outputs or the LSE. `name` is that of a workload's layout.
Strided mla_token_layout(const std::string& name, Index tokens, Index heads, Index width);

TensorView mla_token_view(const DeviceBuffer& buffer, ElementType element, const Strided& layout);

}  // namespace kiln::reference
