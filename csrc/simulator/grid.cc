// Runs a launch's clusters one after another in a seeded order, and by turns while they wait for each other.

#include <memory>
#include <numeric>

#include "cluster.h"

namespace tilewright::simulator {
namespace {

class Dispatcher {
 public:
  explicit Dispatcher(Grid& grid)
      : grid_(grid),
        started_(Geometry(grid.launch).clusters()),
        capacity_(std::max<uint64_t>((grid.launch.context >> 32) / Geometry(grid.launch).cluster_blocks(), 1)) {}

  void Run(uint32_t seed) {
    const uint64_t count = started_.size();
    uint64_t step = seed * uint64_t{2654435761} % count;  // Any step prime to the count visits each cluster once.
    while (std::gcd(++step, count) != 1) continue;
    for (uint64_t i = 0, number = 0; i < count; ++i, number = (number + step) % count) {
      if (!started_[number]) Start(number);
      while (!waiting_.empty()) {
        StartEarliest();
        std::erase_if(waiting_, [](const auto& entry) { return entry.second->Run(); });
      }
    }
  }

 private:
  void Start(uint64_t number) {
    started_[number] = true;
    if (!spare_) spare_ = std::make_unique<Cluster>(grid_);
    spare_->Populate(number);
    if (!spare_->Run()) waiting_[number] = std::move(spare_);
  }

  // A GPU starts clusters in order, while the earlier ones that still run leave it room.
  void StartEarliest() {
    while (earliest_ < started_.size() && started_[earliest_]) ++earliest_;
    const uint64_t resident = std::distance(waiting_.begin(), waiting_.lower_bound(earliest_));
    if (earliest_ < started_.size() && resident < capacity_) Start(earliest_);
  }

  Grid& grid_;
  std::vector<bool> started_;
  const uint64_t capacity_;  // This many clusters surely run at once.
  uint64_t earliest_ = 0;
  std::unique_ptr<Cluster> spare_;
  std::map<uint64_t, std::unique_ptr<Cluster>> waiting_;
};

}  // namespace

std::string Simulate(const Launch& launch, const void* parameters, const std::vector<Region>& regions) {
  const uint32_t seed = launch.context;
  Grid grid{launch, parameters, regions, std::mt19937_64(seed)};
  try {
    Dispatcher(grid).Run(seed);
  } catch (const Fault& fault) {
    return fault.report;
  }
  return "";
}

}  // namespace tilewright::simulator
