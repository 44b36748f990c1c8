#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace kiln {

enum class ElementType : std::uint8_t { kBf16, kFp16 };

// How a tensor that may be quantised is stored. Templates get the number, as kKvFormat.
enum class Format : std::uint8_t { kElement = 0, kE4m3 = 1, kE5m2 = 2 };

// Rendered as `constexpr int name = value;` or `constexpr bool ...`.
struct Constant {
  std::string name;
  std::variant<int, bool> value;

  bool operator==(const Constant&) const = default;
};

// A 64 x n x 16 wgmma on the spec's element type, whose wrapper the prelude must hold.
struct WgmmaShape {
  int n = 0;
  bool a_in_registers = false;
  bool b_transposed = false;
  bool e4m3 = false;  // 64 x n x 32 on FP8 operands instead, which cannot be transposed

  bool operator==(const WgmmaShape&) const = default;
};

// Code compiled from an expression, which takes the place of the template at `path`.
struct GeneratedFile {
  std::string path;
  std::string text;

  bool operator==(const GeneratedFile&) const = default;
};

// All that decides one kernel's source. Only an edit brings a user's text into it.
struct KernelSpec {
  std::string entry;          // the extern "C" kernel, as "attention_decode"
  std::string template_path;  // under templates/, as "attention/decode.cu"
  ElementType element = ElementType::kBf16;
  int threads = 0;       // rendered as kThreads
  int shared_bytes = 0;  // dynamic shared memory; rendered as kSharedBytes
  std::vector<Constant> constants;
  std::vector<WgmmaShape> wgmma_shapes;
  std::vector<GeneratedFile> generated;

  bool operator==(const KernelSpec&) const = default;
};

}  // namespace kiln
