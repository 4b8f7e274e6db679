template <class... Operands>
TW_FUNCTION void execute(Thread* self, Operation operation, Operands... operands) {
  const i64 words[] = {(i64)operands..., 0};
  self->services->execute(self, operation, words, sizeof...(operands));
}

TW_FUNCTION void observe(Thread* self, const void* pointer, int bytes, int alignment, Access access) {
  execute(self, ACCESS, pointer, bytes, alignment, access);
}

TW_FUNCTION void acquired(Thread* self, const void* pointer) { execute(self, ACQUIRE, pointer); }
TW_FUNCTION void released(Thread* self, const void* pointer) { execute(self, RELEASE, pointer); }

// A kernel has thousands of these accesses to the registers of a wgmma, and a call compiles quickest.
template <class T>
static __attribute__((noinline)) T* watch(Thread* self, T* pointer, Access access, int count = 1) {
  observe(self, pointer, count * sizeof(T), sizeof(T), access);
  return pointer;
}
