#include "reference/row_gather_problem.h"

#include <fmt/format.h>

#include <cstring>

#include "driver/pinned_memory.h"
#include "reference/compare.cuh"
#include "reference/mirrored_tensor.h"
#include "reference/row_gather_lookups.h"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

using row_gather::Descriptor;

constexpr Index kMargin = 64;
constexpr DLDataType kE8m0{kDLFloat8_e8m0fnu, 8, 1};

RowGatherWorkload parse_workload(const Json& workload) {
  const Json options = workload.value("options", Json::object());
  const Fields fields(
      options, "row_gather workload's options",
      {"table_mib", "requests", "scales", "history", "on_gpu", "ragged", "strided"});
  return {.tokens = parse_tokens(workload, "row_gather workload"),
          .table_mib = fields.integer("table_mib", {.min = 0, .max = 1 << 20}, 64),
          .requests = fields.integer("requests", {.min = -1, .max = 1 << 20}, -1),
          .scales = fields.choice("scales", {"table", "host", "e8m0", "element", "float", "none"}),
          .history = fields.boolean("history", true),
          .on_gpu = fields.boolean("on_gpu", false),
          .ragged = fields.boolean("ragged", false),
          .strided = fields.boolean("strided", false)};
}

// Pinned, or with a copy on the GPU. It may be huge, so only the rows that are read get values.
class Matrix {
 public:
  Matrix() = default;
  Matrix(DLDataType dtype, Index rows, Index columns, Index gap, bool on_gpu)
      : row_bytes_((columns + gap) * dtype.bits / 8),
        pinned_(rows * row_bytes_),
        copy_(on_gpu ? rows * row_bytes_ : 0),
        view_(on_gpu ? copy_.data() : pinned_.data(), current_device(), dtype, {rows, columns},
              {columns + gap, 1}) {
    if (!on_gpu) view_->device = {kDLCUDAHost, 0};
  }

  [[nodiscard]] const DLTensor* get() const { return view_.get(); }

  template <typename T>
  [[nodiscard]] T* row(Index index) const {
    return reinterpret_cast<T*>(pinned_.data() + index * row_bytes_);
  }

  void publish(CUstream stream) const { copy_.upload(pinned_.data(), copy_.bytes(), stream); }

 private:
  Index row_bytes_ = 0;
  PinnedBuffer pinned_;
  DeviceBuffer copy_;
  TensorView view_;
};

class RowGatherProblem final : public Problem {
 public:
  RowGatherProblem(const Descriptor& descriptor, const RowGatherWorkload& workload)
      : descriptor_(descriptor),
        workload_(workload),
        rows_(
            std::min((Index{workload.table_mib} << 16) / descriptor.row_chunks(), Index{1} << 29)),
        lookups_(descriptor, workload, workload.ragged ? 3 * rows_ : rows_),
        table_(dtype_of(descriptor.table_format, descriptor.dtype), rows_, descriptor.head_dim,
               gap(16), workload.on_gpu),
        layout_{.rows = workload.tokens,
                .groups = descriptor.heads,
                .width = descriptor.head_dim,
                .row_stride = descriptor.heads * (descriptor.head_dim + gap(8)) + gap(24),
                .group_stride = descriptor.head_dim + gap(8),
                .first = kMargin},
        out_(allocate<Bits>(end_of(layout_) + kMargin)),
        out_view_(out_.data(), current_device(), dtype_of(descriptor.dtype),
                  {layout_.rows, layout_.groups, layout_.width},
                  {layout_.row_stride, layout_.group_stride, 1}, kMargin) {
    const OwnedStream stream;
    args_ = {.size = sizeof args_,
             .out = out_view_.get(),
             .table = table_.get(),
             .table_scale = make_scales(stream.handle()),
             .first_row = workload.ragged ? static_cast<int>(rows_) : 0};
    redraw(0, stream.handle());
    lookups_.describe(args_);
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  // The floor that follows from it is that of the GPU's memory, which the link is far from.
  [[nodiscard]] Work work() const override {
    const double row_bytes = 16.0 * descriptor_.row_chunks() + 2.0 * descriptor_.head_dim;
    return {.bytes = row_bytes * workload_.tokens * descriptor_.heads};
  }

  void poison_outputs(CUstream stream) override { out_.fill(kPoisonByte, stream); }

  Verdict verify(CUstream stream) override {
    synchronize(stream);
    const std::vector<Bits> got = to_host<Bits>(out_, stream);
    Verdict verdict{.passed = true};
    if (got == expected_) return verdict;
    Faults faults;
    for (Index i = 0; i < std::ssize(got); ++i) {
      if (got[i] == expected_[i]) continue;
      faults.add([&] {
        return fmt::format("token {}, offset {} holds {:#06x}, expected {:#06x}",
                           (i - kMargin) / layout_.row_stride, (i - kMargin) % layout_.row_stride,
                           got[i], expected_[i]);
      });
    }
    faults.report(fmt::format("values are wrong, where poison is {:#x}", kPoison), verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    synchronize(stream);  // the host is about to write what a run reads
    std::mt19937_64 random(seed);
    const std::vector<std::int64_t> indices = lookups_.redraw(random, stream);
    expected_.assign(out_.bytes() / sizeof(Bits), kPoison);
    for (Index i = 0; i < std::ssize(indices); ++i) {
      Bits* const out = &expected_[layout_.offset(i / layout_.groups, i % layout_.groups)];
      const Index row = indices[i] - args_.first_row;
      if (row < 0 || row >= rows_) {
        std::fill_n(out, layout_.width, 0);
        continue;
      }
      // A row that is read twice gets the same values twice.
      std::minstd_rand values(row * 7919 + seed + 1);
      if (descriptor_.is_fp8()) {
        draw_fp8_row(row, values, out);
      } else {
        std::generate_n(out, layout_.width, [&] { return static_cast<Bits>(values() >> 8); });
        std::copy_n(out, layout_.width, table_.row<Bits>(row));
      }
    }
    table_.publish(stream);
    block_scales_.publish(stream);
  }

 private:
  static constexpr float kTableScale = 0.0371F;

  [[nodiscard]] Index gap(Index elements) const { return workload_.strided ? elements : 0; }

  const DLTensor* make_scales(CUstream stream) {
    const std::string& kind = workload_.scales;
    if (!descriptor_.is_fp8() || kind == "none") return nullptr;
    if (kind == "host") table_scale_.assign_on_cpu(kTableScale);
    if (kind == "table") table_scale_.assign(std::vector{kTableScale}, stream);
    if (table_scale_.get() != nullptr) return table_scale_.get();

    const int chunks = descriptor_.row_chunks();
    const auto make = [&](DLDataType dtype, Index blocks) {
      block_scales_ = Matrix(dtype, rows_, blocks, gap(1), workload_.on_gpu);
    };
    if (kind == "e8m0") make(kE8m0, chunks % 2 == 0 ? chunks / 2 : chunks);
    if (kind == "element") make(dtype_of(descriptor_.dtype), chunks);
    if (kind == "float") make(kFloat32, 1);
    return block_scales_.get();
  }

  // Stores the scale of one block, if blocks have their own, and returns its value.
  float draw_scale(Index row, Index block, std::minstd_rand& random) const {
    if (block_scales_.get() == nullptr) return table_scale_.get() != nullptr ? kTableScale : 1;
    const int exponent = static_cast<int>(random() % 12) - 9;
    const float scale = std::ldexp(1 + static_cast<float>(random() % 128) / 128, exponent);
    switch (block_scales_.get()->dtype.bits) {
      case 8:
        block_scales_.row<Byte>(row)[block] = 127 + exponent;
        return std::ldexp(1.0F, exponent);
      case 16:
        block_scales_.row<Bits>(row)[block] = bits_of(scale);
        return scale;
      default:
        return block_scales_.row<float>(row)[block] = scale;
    }
  }

  void draw_fp8_row(Index row, std::minstd_rand& random, Bits* expected) const {
    const Index blocks = block_scales_.get() != nullptr ? block_scales_.get()->shape[1] : 1;
    const Index width = layout_.width / blocks;
    for (Index block = 0; block < blocks; ++block) {
      const float scale = draw_scale(row, block, random);
      for (Index i = block * width; i < (block + 1) * width; ++i) {
        const auto bits = static_cast<Byte>(random() >> 8);
        const Byte stored = (bits & 0x7f) == 0x7f ? bits - 1 : bits;  // not NaN
        table_.row<Byte>(row)[i] = stored;
        const float value = widen_fp8(kE4m3Format, stored) * scale;
        expected[i] = bits_of(static_cast<float>(round_to(dtype_of(descriptor_.dtype), value)));
      }
    }
  }

  [[nodiscard]] Bits bits_of(float exact) const {
    return descriptor_.dtype == ElementType::kBf16 ? narrow<true>(exact) : narrow<false>(exact);
  }

  Descriptor descriptor_;
  RowGatherWorkload workload_;
  Index rows_;
  Lookups lookups_;
  Matrix table_, block_scales_;
  UploadedTensor table_scale_;
  Strided layout_;
  DeviceBuffer out_;
  TensorView out_view_;
  kiln_row_gather_args args_{};
  std::vector<Bits> expected_;  // all of the buffer
};

}  // namespace

Limits row_gather_limits(const Json& workload) {
  return {.max_tokens = parse_workload(workload).tokens};
}

std::vector<Json> row_gather_edge_workloads(const Json& descriptor) {
  const auto small = [](const char* name, int tokens, Json options) {
    options.emplace("table_mib", 1);
    return token_workload(name, tokens, options);
  };
  // More than any candidate's blocks take at once.
  const Descriptor parsed = row_gather::parse_descriptor(descriptor);
  const int many = (1 << 18) / (parsed.heads * parsed.row_chunks()) + 3;
  return {small("no-tokens", 0, Json::object()),
          small("no-rows", 3, {{"table_mib", 0}, {"scales", "e8m0"}}),
          small("no-requests", 2, {{"requests", 0}}),
          small("1-token", 1, {{"scales", "host"}}),
          small("decode", 38, {{"ragged", true}, {"scales", "float"}}),
          small("no-history", 34, {{"requests", 3}, {"history", false}, {"scales", "none"}}),
          small("ragged", 70,
                {{"requests", 40}, {"ragged", true}, {"strided", true}, {"scales", "e8m0"}}),
          small("on-gpu", 71,
                {{"requests", 9}, {"ragged", true}, {"on_gpu", true}, {"scales", "element"}}),
          small("many-tokens", many, {{"requests", 5}, {"scales", "e8m0"}})};
}

std::unique_ptr<Problem> make_row_gather_problem(const Json& descriptor, const Json& workload,
                                                 const KernelLoader& /*load*/) {
  return std::make_unique<RowGatherProblem>(row_gather::parse_descriptor(descriptor),
                                            parse_workload(workload));
}

}  // namespace kiln::reference
