#pragma once

#include <memory>

#include "ops/operation.h"

namespace kiln::attention {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::mla {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::delta_rule {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::indexer {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::top_k {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::sparse_prefill {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::append {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::merge {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::moe {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::attn_res {
std::unique_ptr<Operation> make_summary_operation(const Json& descriptor);
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}  // namespace kiln::attn_res

namespace kiln::mhc {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::hyper_connection {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::route {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::grouped_gemm {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::mamba {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::short_conv {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}
