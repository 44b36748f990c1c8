#include "ops/repack/operation.h"

#include "descriptor/tensor.h"
#include "gemm/repack_params.h"
#include "ops/family_operation.h"
#include "ops/repack/arguments.h"
#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::repack {
namespace {

class RepackLauncher final : public Launcher {
 public:
  RepackLauncher(const Descriptor& descriptor, const Kernel& kernel)
      : descriptor_(descriptor), kernel_(kernel) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_repack_args*>(untyped);
    const gemm::Shape& shape = descriptor_.shape;
    if (!descriptor_.transposes()) {
      gemm::launch_repack(shape, descriptor_.checkpoint, kernel_, args.source, *args.packed,
                          stream);
      return;
    }
    const gemm::TransposeParams params{address_of<const unsigned short>(*args.source.values),
                                       address_of<unsigned short>(*args.packed),
                                       stride_of(*args.packed, 0) / kElementBytes};
    const std::int64_t blocks = args.packed->shape[0] *
                                ceil_div(shape.depth, gemm::kTransposeSide) *
                                ceil_div(shape.weight_rows(), gemm::kTransposeSide);
    if (blocks > 0) kernel_.launch(static_cast<unsigned>(blocks), &params, stream);
  }

 private:
  Descriptor descriptor_;
  Kernel kernel_;
};

// It runs once for a model, so it has nothing to tune: its one config is empty.
class Repack final : public FamilyOperation<Descriptor, kiln_repack_args> {
 public:
  explicit Repack(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return {{"all", {{"experts", 8}}}}; }

  [[nodiscard]] std::vector<Config> candidates(std::size_t /*bucket*/,
                                               const Target& /*target*/) const override {
    std::vector<Config> configs;
    configs.push_back(Config::object());
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& /*target*/) const override {
    refuse_unknown_fields(config, Config::object());
    const gemm::Shape& shape = parsed().shape;
    if (!parsed().transposes()) return {gemm::repack_spec(shape, parsed().checkpoint)};
    return {{.entry = "gemm_repack_transposed",
             .template_path = "gemm/repack_transposed.cu",
             .element = shape.dtype,
             .threads = 256,
             .constants = {{"kDepth", shape.depth}, {"kWeightRows", shape.weight_rows()}}}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& /*config*/,
                                                   std::span<const Kernel> loaded,
                                                   const Target& /*target*/) const override {
    return std::make_unique<RepackLauncher>(parsed(), loaded.front());
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& /*batch*/) const override { return 0; }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Repack>(descriptor);
}

std::size_t packed_bytes(const Json& canonical_descriptor) {
  return parse_descriptor(canonical_descriptor).expert_bytes();
}

}  // namespace kiln::repack
