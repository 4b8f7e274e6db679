#define TW_FUNCTION static __device__ __forceinline__
#define TW_MATH(name) ::name
#define TW_UNROLL _Pragma("unroll")

// Before CUDA 12.9, ptxas serializes every wgmma of a loop whose accumulator starts undefined.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
#define TW_UNSET = {}
#else
#define TW_UNSET
#endif

template <class T, int N>
struct Line {
  T lanes[N];
  __device__ __forceinline__ T& operator[](int lane) { return lanes[lane]; }
  __device__ __forceinline__ const T& operator[](int lane) const { return lanes[lane]; }
};

template <class To, class From>
TW_FUNCTION To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

extern __shared__ __align__(1024) char shared_memory[];
