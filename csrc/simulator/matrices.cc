// ldmatrix, stmatrix, mma.sync and wgmma, with the fragment and descriptor layouts of the PTX manual.

#include <bit>
#include <cmath>
#include <cstring>
#include <memory>

#include "cluster.h"
#include "floats.h"

namespace tilewright::simulator {
namespace {

constexpr int kDepthBytes = 32;  // Every instruction covers this much of K.

// An operand with K as its second axis, decoded.
class Matrix {
 public:
  Matrix(tw::Element element, int rows)
      : bytes(element == tw::FLOAT32   ? 4
              : element <= tw::FLOAT16 ? 2
                                       : 1),
        depth(kDepthBytes / bytes),
        element_(element),
        values_(rows * depth) {}

  const int bytes, depth;

  void Set(int row, int k, const void* source) {
    uint32_t bits = 0;
    std::memcpy(&bits, source, bytes);
    values_[row * depth + k] = Decode(bits);
  }

  // One register of a thread's fragment holds four bytes of one row.
  void SetWord(int row, int byte, uint32_t word) {
    for (int i = 0; i < 4; i += bytes) Set(row, (byte + i) / bytes, reinterpret_cast<char*>(&word) + i);
  }

  void SetFragmentsOfA(int thread, Operands words) {
    for (int i = 0; i < 4; ++i) SetWord(RowOf(thread) + i % 2 * 8, i / 2 * 16 + thread % 4 * 4, words[i]);
  }

  static int RowOf(int thread) { return thread / kWarpSize * 16 + thread % kWarpSize / 4; }

  // Adds a thread's share of `*this @ b.T` to its accumulators.
  void Multiply(const Matrix& b, int thread, void* accumulators, bool accumulate) const {
    for (size_t i = 0; i < b.values_.size() / depth / 2; ++i) {
      const double* left = &values_[(RowOf(thread) + i / 2 % 2 * 8) * depth];
      const double* right = &b.values_[(i / 4 * 8 + thread % 4 * 2 + i % 2) * depth];
      double sum = 0;
      for (int k = 0; k < depth; ++k) sum += left[k] * right[k];
      if (element_ == tw::INT8) {
        uint32_t& x = static_cast<uint32_t*>(accumulators)[i];
        x = (accumulate ? x : 0) + int32_t(sum);
      } else {
        float& x = static_cast<float*>(accumulators)[i];
        x = (accumulate ? x : 0) + sum;
      }
    }
  }

 private:
  double Decode(uint32_t bits) const {
    switch (element_) {
      case tw::BFLOAT16: return std::bit_cast<float>(bits << 16);
      case tw::FLOAT16: return SmallFloat(bits, 5, 10, true);
      case tw::FLOAT32: return std::bit_cast<float>(bits & ~0x1FFFu);  // read as TF32
      case tw::FLOAT8_E4M3FN: return SmallFloat(bits, 4, 3, false);
      case tw::FLOAT8_E5M2: return SmallFloat(bits, 5, 2, true);
      default: return int8_t(bits);
    }
  }

  tw::Element element_;
  std::vector<double> values_;
};

// Returns the address of an element of the matrix that a wgmma descriptor names.
size_t AddressIn(uint64_t descriptor, bool transposed, int row, int k, int element_bytes) {
  const auto field = [&](int shift) { return (descriptor >> shift & 0x3FFF) * 16; };
  const size_t leading = field(16), stride = field(32), span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
  // Memory holds groups of eight lines, each `span` bytes long. A line runs along K unless the matrix is transposed.
  const size_t line = transposed ? k : row, byte = (transposed ? row : k) * element_bytes;
  const bool swapped = transposed && span == 16;
  const size_t offset = line / 8 * (swapped ? leading : stride) + byte / span * (swapped ? stride : leading);
  return Swizzled(field(0) + offset + line % 8 * span + byte % span, span);
}

}  // namespace

void Cluster::MoveMatrices(Fiber& fiber, Operands operands, tw::Access access) {
  const bool loads = access == tw::READ, transpose = operands[1];
  const auto count_in = [loads](Operands x) -> int { return loads ? x[2] : x.size() - 2; };
  const int count = count_in(operands);
  if (fiber.rank % kWarpSize < 8 * count) SharedOffset(fiber, operands[0], 16, 16);
  Together(fiber, kWarpSize, loads ? "ldmatrix" : "stmatrix", operands, [&](std::span<Fiber> warp) {
    for (const Fiber& lane : warp)
      if (count_in(lane.operands) != count || lane.operands[1] != transpose)
        Fail(lane, "divergence", Text("gives another count or transposition than ", Name(fiber), " does"));
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int half = 0; half < 2 * count; ++half) {
        const int across = lane / 4, along = lane % 4 * 2 + half % 2;
        const int row = transpose ? along : across, column = transpose ? across : along;
        const size_t offset = warp[half / 2 * 8 + row].operands[0] - tw::SHARED_WINDOW + 2 * column;
        const Fiber& holder = warp[lane];
        Record(*fiber.home, offset, 2, TouchBy(holder, access), holder.clock);
        if (loads) {
          std::memcpy(reinterpret_cast<char*>(holder.operands[3]) + 2 * half, fiber.home->memory + offset, 2);
        } else {
          const uint16_t bits = holder.operands[2 + half / 2] >> half % 2 * 16;
          std::memcpy(fiber.home->memory + offset, &bits, 2);
        }
      }
  });
}

void Cluster::Mma(Fiber& fiber, Operands operands) {
  RequireNotInFlight(fiber, operands[0], 4 * sizeof(float), tw::WRITE);
  Together(fiber, kWarpSize, "mma", operands, [&](std::span<Fiber> warp) {
    Matrix a(tw::Element(operands[1]), 16), b(tw::Element(operands[1]), 8);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      a.SetFragmentsOfA(lane, warp[lane].operands.subspan(2));
      for (int i = 0; i < 2; ++i) b.SetWord(lane / 4, i * 16 + lane % 4 * 4, warp[lane].operands[6 + i]);
    }
    for (int lane = 0; lane < kWarpSize; ++lane)
      a.Multiply(b, lane, reinterpret_cast<void*>(warp[lane].operands[0]), true);
  });
}

void Cluster::Wgmma(Fiber& fiber, Operands x) {
  if (!fiber.has_fenced_registers) Fail(fiber, "missing wgmma.fence", "starts its first wgmma without wgmma_fence()");
  Together(fiber, kWarpgroupSize, "wgmma", x, [&](std::span<Fiber> group) {
    const bool a_in_registers = x.size() > 8;
    // Where B's elements differ from A's, their type is in the second byte.
    const auto a = std::make_shared<Matrix>(tw::Element(x[1] & 0xFF), 64),
               b = std::make_shared<Matrix>(tw::Element(x[1] >> 8 ? x[1] >> 8 : x[1]), x[2]);
    Clock common = fiber.clock;
    Touch touch{};
    for (int thread = kWarpgroupSize - 1; thread >= 0; --thread) {
      Fiber& member = group[thread];
      const size_t uniform = a_in_registers ? 7 : 8;
      if (member.operands.size() != x.size() || !std::equal(&x[1], x.data() + uniform, &member.operands[1]))
        Fail(member, "divergence", Text("gives wgmma other operands than ", Name(fiber), " does"));
      if (a_in_registers) a->SetFragmentsOfA(thread, member.operands.subspan(7));
      common.Meet(member.clock);
      touch = Enqueue(member, member.wgmmas, tw::READ, Engine::kWgmma,
                      [a, b, thread, sums = reinterpret_cast<void*>(member.operands[0]), accumulate = bool(x[3])] {
                        a->Multiply(*b, thread, sums, accumulate);
                      });
    }
    const auto read = [&](Matrix& matrix, int rows, uint64_t descriptor, bool transposed) {
      for (int row = 0; row < rows; ++row)
        for (int k = 0; k < matrix.depth; ++k) {
          const size_t offset =
              SharedOffset(fiber, AddressIn(descriptor, transposed, row, k, matrix.bytes), matrix.bytes, 1);
          if (offset % 16 == 0) Record(*fiber.home, offset, 16, touch, common);
          matrix.Set(row, k, fiber.home->memory + offset);
        }
    };
    if (!a_in_registers) read(*a, 64, x[7], x[4]);
    read(*b, x[2], x[6], x[5]);
  });
  Hold(fiber, x[0], x[2] / 2 * sizeof(float), tw::WRITE);
}

}  // namespace tilewright::simulator
