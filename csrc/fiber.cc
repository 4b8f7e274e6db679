#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>

extern "C" void tilewright_fiber_start();

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl tilewright_switch, tilewright_fiber_start
  .hidden tilewright_switch, tilewright_fiber_start
tilewright_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
tilewright_fiber_start:
  mov %r14, %rdi
  call *%r15
  ud2
  .popsection
)");
constexpr int kFrameWords = 7, kReturnWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .globl tilewright_switch, tilewright_fiber_start
  .hidden tilewright_switch, tilewright_fiber_start
  .balign 4
tilewright_switch:
  sub sp, sp, #160
  stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
tilewright_fiber_start:
  mov x0, x20
  blr x19
  brk #0
  .popsection
)");
constexpr int kFrameWords = 20, kReturnWord = 11;
#else
#error "Tilewright supports x86-64 and aarch64"
#endif

namespace tilewright {

void* PrepareFiber(char* stack_top, void (*entry)(void*), void* argument) {
  void** frame = reinterpret_cast<void**>(stack_top) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[0] = reinterpret_cast<void*>(entry);
  frame[1] = argument;
  frame[kReturnWord] = reinterpret_cast<void*>(tilewright_fiber_start);
  return frame;
}

Arena::~Arena() {
  if (start_) munmap(start_, bytes_);
}

char* Arena::Reserve(size_t bytes) {
  if (start_ && bytes <= bytes_) return start_;
  if (start_) munmap(start_, bytes_);
  bytes_ = std::max<size_t>(bytes, 1);
  void* mapped = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  start_ = mapped == MAP_FAILED ? nullptr : static_cast<char*>(mapped);
  if (start_) madvise(start_, bytes_, MADV_NOHUGEPAGE);  // a stack touches a page or two of its span
  return start_;
}

}  // namespace tilewright
