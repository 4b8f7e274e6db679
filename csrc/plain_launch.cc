// Host launches for runtime/python_launcher.py, which reaches this through ctypes.

#include <cstdlib>
#include <cstring>

#include "host_launch.h"
#include "simulator/simulator.h"

// Returns a HostStatus. `*report` becomes the simulator's report, if it has one, for the caller to free.
extern "C" __attribute__((visibility("default"))) int tilewright_launch_on_host(
    const tilewright::Launch* launch, const void* parameters, const tilewright::simulator::Region* regions, int count,
    char** report) {
  if (launch->backend != tilewright::Backend::kSimulator) return tilewright::LaunchOnHost(*launch, parameters);
  const std::string text = tilewright::simulator::Simulate(*launch, parameters, {regions, regions + count});
  if (!text.empty()) *report = strdup(text.c_str());
  return tilewright::kFinished;
}
