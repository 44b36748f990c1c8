#pragma once

#include <memory>

#include "ops/operation.h"

namespace kiln::attention {
std::unique_ptr<Operation> make_operation(const Json& descriptor);
}

namespace kiln::mla {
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
