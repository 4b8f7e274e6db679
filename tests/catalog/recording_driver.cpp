// The fake driver, with what the native launcher needs, and with launches of any parameters.
#define cuLaunchKernelEx launch_with_four_parameters
#include "../driver/fake_driver.cpp"
#undef cuLaunchKernelEx

extern "C" {
int expected_sizes[32];  // set by the test, and ended by 0
unsigned char received[1024];
int launches, used_pdl;

int cuTensorMapReplaceAddress(Map* map, uint64_t address) {
  if (uintptr_t(map) % 64) return INVALID_VALUE;
  map->address = address;
  return OK;
}
int cuLaunchKernelEx(const Config* config, Handle function, void** arguments, void**) {
  for (int i = 0, at = 0; expected_sizes[i]; at += expected_sizes[i++]) memcpy(received + at, arguments[i], expected_sizes[i]);
  ++launches;
  used_pdl = config->count && config->attributes->id == 6;
  return record(config, function);
}
int cuLaunchKernel(Handle function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                   unsigned shared_bytes, Handle stream, void** arguments, void**) {
  const Config config{{x, y, z, width, height, depth, shared_bytes}, stream, nullptr, 0};
  return cuLaunchKernelEx(&config, function, arguments, nullptr);
}
}
