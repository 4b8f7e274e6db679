// The fake driver, with launches that take any parameters and do nothing.
#define cuLaunchKernelEx recording_launch
#define cuTensorMapReplaceAddress recording_replace_address
#include "../driver/fake_driver.cpp"
#undef cuLaunchKernelEx
#undef cuTensorMapReplaceAddress

extern "C" int cuLaunchKernelEx(const Config* config, Handle function, void**, void**) { return record(config, function); }
extern "C" int cuTensorMapReplaceAddress(void*, void*) { return OK; }
