#define TW_FUNCTION static inline __attribute__((always_inline))
#define TW_MATH(name) __builtin_##name
#define TW_UNROLL
#define TW_UNSET

template <class T, int N>
struct Vector {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N>
using Line = typename Vector<T, N>::type;

template <class To, class From>
TW_FUNCTION To bit_cast(const From& from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

TW_FUNCTION void sync(Thread* self, Scope scope, int barrier, int count) {
  self->services->sync(self, scope, barrier, count);
}
TW_FUNCTION u64 shuffle(Thread* self, u64 value, int lane) { return self->services->exchange(self, value)[lane & 31]; }
TW_FUNCTION u32 ballot(Thread* self, bool test) {
  const u64* offered = self->services->exchange(self, test);
  u32 mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= u32(offered[lane] & 1) << lane;
  return mask;
}
TW_FUNCTION void flush(Thread* self) { self->services->flush(); }
