#include "search/time_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <set>

namespace kiln::search {
namespace {

// Losses are logarithms of the excess over the best time plus this, which spreads the fast configs
// and crowds the slow ones.
constexpr double kExcessOffset = 0.05;
constexpr double kNoiseVariance = 0.02;

constexpr double kUsualWeight = 0.3;
constexpr std::array kWeights = {0.01, 0.08, kUsualWeight, 1.2, 5.0};
constexpr double kWeightPriorStrength = 0.25;

double dot(const std::vector<double>& shorter, const std::vector<double>& other) {
  return std::inner_product(shorter.begin(), shorter.end(), other.begin(), 0.0);
}

// With a mean of 0 and a deviation of at most 1.
std::vector<double> losses_of(std::span<const Observation> observations) {
  double best_us = HUGE_VAL;
  double worst_us = 0;
  for (const Observation& seen : observations) {
    best_us = std::min(best_us, seen.us.value_or(HUGE_VAL));
    worst_us = std::max(worst_us, seen.us.value_or(0));
  }
  const double failed_us = std::max(worst_us, 1.5 * best_us);
  std::vector<double> losses;
  for (const Observation& seen : observations) {
    losses.push_back(std::log(seen.us.value_or(failed_us) / best_us - 1 + kExcessOffset));
  }
  const double mean = std::reduce(losses.begin(), losses.end()) / std::ssize(losses);
  for (double& loss : losses) loss -= mean;
  const double deviation = std::max(0.3, std::sqrt(dot(losses, losses) / std::ssize(losses)));
  for (double& loss : losses) loss /= deviation;
  return losses;
}

}  // namespace

TimeModel::TimeModel(std::span<const Observation> observations) : losses_(losses_of(observations)) {
  std::set<std::string> fields;
  for (const Observation& seen : observations) {
    for (const auto& field : seen.config.items()) fields.insert(field.key());
  }
  fields_.assign(fields.begin(), fields.end());
  weights_.assign(fields_.size(), kUsualWeight);
  for (const Observation& seen : observations) points_.push_back(place(seen.config));
  learn_weights();
}

TimeModel::Point TimeModel::place(const Config& config) const {
  Point point;
  for (const std::string& field : fields_) {
    // 0 lies an octave below 1.
    point.push_back(config.contains(field) ? std::log2(std::max(config[field].get<double>(), 0.5))
                                           : std::nan(""));
  }
  return point;
}

// Matérn's covariance of order 3/2.
double TimeModel::likeness(const Point& a, const Point& b) const {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double step = a[i] - b[i];
    if (std::isnan(a[i]) != std::isnan(b[i])) squares += 1;
    if (!std::isnan(step)) squares += weights_[i] * step * step;
  }
  const double distance = std::sqrt(3 * squares);
  return (1 + distance) * std::exp(-distance);
}

// Solves with the first rows of the factor.
std::vector<double> TimeModel::whiten(std::vector<double> values) const {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::vector<double>& row = cholesky_[i];
    values[i] -= std::inner_product(row.begin(), row.end() - 1, values.begin(), 0.0);
    values[i] /= row.back();
  }
  return values;
}

// Returns the negative logarithm of the losses' likelihood, but for a constant.
double TimeModel::fit() {
  cholesky_.clear();
  double log_determinant = 0;
  for (const Point& point : points_) {
    std::vector<double> row(cholesky_.size());
    for (std::size_t j = 0; j < row.size(); ++j) row[j] = likeness(point, points_[j]);
    row = whiten(std::move(row));
    row.push_back(std::sqrt(std::max(1 + kNoiseVariance - dot(row, row), kNoiseVariance)));
    log_determinant += std::log(row.back());
    cholesky_.push_back(std::move(row));
  }
  whitened_losses_ = whiten(losses_);
  return dot(whitened_losses_, whitened_losses_) / 2 + log_determinant;
}

void TimeModel::learn_weights() {
  for (std::size_t field = 0; field < fields_.size(); ++field) {
    const auto is_same = [&](const Point& point) { return point[field] == points_[0][field]; };
    if (std::ranges::all_of(points_, is_same)) continue;
    std::array<double, kWeights.size()> surprises{};
    for (std::size_t i = 0; i < kWeights.size(); ++i) {
      weights_[field] = kWeights[i];
      surprises[i] =
          fit() + kWeightPriorStrength * std::pow(std::log(kWeights[i] / kUsualWeight), 2);
    }
    weights_[field] = kWeights[std::ranges::min_element(surprises) - surprises.begin()];
  }
  fit();
}

double TimeModel::expected_gain(const Config& config) const {
  const Point point = place(config);
  std::vector<double> links;
  links.reserve(points_.size());
  for (const Point& seen : points_) links.push_back(likeness(point, seen));
  links = whiten(std::move(links));
  const double deviation = std::sqrt(std::max(1 - dot(links, links), 1e-6));
  const double z = (std::ranges::min(losses_) - dot(links, whitened_losses_)) / deviation;
  const double chance = std::erfc(-z / std::numbers::sqrt2) / 2;
  const double density = std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi);
  return std::max(deviation * (z * chance + density), 1e-30);
}

}  // namespace kiln::search
