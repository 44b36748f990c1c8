#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/operation.h"

namespace kiln::search {

struct Observation {
  Config config;
  std::optional<double> us;  // none if it failed, spilled or was serialised: it counts as slowest
};

// Predicts a config's time from those of configs like it: a Gaussian process over the logarithms of
// the tile fields, which learns from the observations how much each field matters.
class TimeModel {
 public:
  // At least one observation has a time.
  explicit TimeModel(std::span<const Observation> observations);

  // By how much the config is expected to beat the best so far, counting a loss as nothing. Only
  // the ratios of its results have a meaning.
  [[nodiscard]] double expected_gain(const Config& config) const;

 private:
  using Point = std::vector<double>;  // NaN for a field that the config lacks

  [[nodiscard]] Point place(const Config& config) const;
  [[nodiscard]] double likeness(const Point& a, const Point& b) const;
  [[nodiscard]] std::vector<double> whiten(std::vector<double> values) const;
  double fit();
  void learn_weights();

  std::vector<std::string> fields_;
  std::vector<double> weights_;  // of each field's squared distance
  std::vector<Point> points_;
  std::vector<double> losses_;
  std::vector<std::vector<double>> cholesky_;  // rows of the covariance's lower factor
  std::vector<double> whitened_losses_;
};

}  // namespace kiln::search
