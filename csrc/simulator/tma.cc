// The Tensor Memory Accelerator: tiled, im2col and bulk copies.

#include <cstring>
#include <memory>

#include "cluster.h"
#include "floats.h"

namespace tilewright::simulator {
namespace {

constexpr size_t kBoxAlignment = 128, kChunk = 16;
constexpr int kOffsetBits = 16;        // The spatial axes of an im2col copy share these.
constexpr uint16_t kNanFill = 0x7FF7;  // It is repeated to the element's width.

// tma/simulated.py writes this in place of the driver's opaque bytes. Axes are innermost first.
struct Map {
  char* start;
  int64_t sizes[5], strides[4];  // Strides are in bytes, from the second axis on.
  uint16_t box[5];               // For im2col these are channels and pixels.
  int16_t lower[3], upper[3];
  uint8_t steps[5];
  uint8_t rank, im2col, element_bytes, swizzle, interleave, nan_fill, tfloat32;

  int first_spatial_axis() const { return interleave ? 0 : 1; }
  size_t unit() const { return interleave ? interleave : element_bytes; }

  char* At(const int64_t* position) const {
    uint64_t offset = 0;  // It wraps around, as in the hardware.
    for (int axis = 0; axis < rank; ++axis) {
      if (position[axis] < 0 || position[axis] >= sizes[axis]) return nullptr;
      offset += uint64_t(position[axis]) * (axis ? uint64_t(strides[axis - 1]) : unit());
    }
    return start + int64_t(offset);
  }
};

// Calls `row(position)` for the start of each row of the box.
template <class Row>
void TiledRows(const Map& map, Operands start, Row row) {
  int64_t position[5] = {};
  std::copy_n(start.begin(), map.rank, position);
  for (int axis;;) {
    row(position);
    for (axis = 1; axis < map.rank; position[axis] = start[axis], ++axis) {
      if (map.interleave && axis == map.rank - 2) continue;  // A copy takes one group of channels.
      if ((position[axis] += map.steps[axis]) < start[axis] + map.box[axis]) break;
    }
    if (axis >= map.rank) return;
  }
}

// Does the same for each pixel of the column. The window wraps at its corners, and the offsets shift what is read.
template <class Row>
void Im2colRows(const Map& map, Operands start, Row row) {
  const int images = map.rank - 1, spatial = map.rank - 2, first = map.first_spatial_axis();
  int64_t position[5] = {}, shifted[5] = {};
  std::copy_n(start.begin(), map.rank, position);
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    std::ranges::copy(position, shifted);
    for (int i = 0; i < spatial; ++i) shifted[first + i] += start[map.rank + i];
    row(shifted);
    int i = 0;
    for (; i < spatial && (position[first + i] += map.steps[first + i]) >= map.sizes[first + i] + map.upper[i]; ++i)
      position[first + i] = map.lower[i];
    if (i == spatial) position[images] += map.steps[images];
  }
}

void RoundToTfloat32(char* element) {
  uint32_t bits;
  std::memcpy(&bits, element, 4);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  bits = (is_nan ? 0x7FFFFFFF : bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu;
  std::memcpy(element, &bits, 4);
}

template <class T, class Sum = std::plus<T>>
void AddEach(char* totals, const char* terms, size_t bytes, Sum sum = {}) {
  for (size_t i = 0; i < bytes; i += sizeof(T)) {
    T total, term;
    std::memcpy(&total, totals + i, sizeof(T)), std::memcpy(&term, terms + i, sizeof(T));
    total = sum(total, term);
    std::memcpy(totals + i, &total, sizeof(T));
  }
}

void Add(tw::Element element, char* totals, const char* terms, size_t bytes) {
  switch (element) {
    case tw::UINT32: return AddEach<uint32_t>(totals, terms, bytes);
    case tw::UINT64: return AddEach<uint64_t>(totals, terms, bytes);
    case tw::FLOAT32: return AddEach<float>(totals, terms, bytes);
    case tw::FLOAT64: return AddEach<double>(totals, terms, bytes);
    default:
      return AddEach<uint16_t>(totals, terms, bytes, [bits = element == tw::BFLOAT16 ? 8 : 5](uint16_t a, uint16_t b) {
        return HalfBits(SmallFloat(a, bits, 15 - bits, true) + SmallFloat(b, bits, 15 - bits, true), bits);
      });
  }
}

}  // namespace

struct Cluster::Transfer {
  struct Piece {
    size_t offset;  // This is in shared memory.
    char* global;   // This is null outside the array.
  };
  Map map;
  size_t piece_bytes;
  std::vector<Piece> pieces;

  size_t bytes() const { return pieces.size() * piece_bytes; }
};

Cluster::Transfer Cluster::Walk(const Fiber& fiber, long long address, long long map_pointer, Operands start) {
  Transfer transfer;
  const Map& map = *static_cast<Map*>(std::memcpy(&transfer.map, reinterpret_cast<void*>(map_pointer), sizeof map));
  SharedOffset(fiber, address, kChunk, kBoxAlignment);
  if (const size_t excess = start[0] * map.unit() % kChunk)
    Fail(fiber, "misaligned access",
         Text("starts a TMA copy at coordinate ", start[0], " of the last axis, ", excess,
              " bytes past a multiple of 16"));
  const int spatial = map.im2col ? map.rank - 2 : 0;
  for (int i = 0, axis = map.first_spatial_axis(); i < spatial; ++i, ++axis) {
    if (start[axis] < map.lower[i] || start[axis] >= map.sizes[axis] + map.upper[i])
      Fail(fiber, "out-of-bounds access",
           Text("starts an im2col copy at ", start[axis], ", outside the map's corners"));
    if (const long long offset = start[map.rank + i], limit = 1 << kOffsetBits / spatial; offset >= limit)
      Fail(fiber, "out-of-bounds access", Text("gives an im2col offset of ", offset, ", and the most is ", limit - 1));
  }

  transfer.piece_bytes = std::min(map.unit(), kChunk);
  const auto row = [&](const int64_t* first) {
    int64_t position[5] = {};
    std::copy_n(first, map.rank, position);
    const size_t row_start = address;
    for (; position[0] < first[0] + (map.im2col && map.interleave ? 1 : map.box[0]); position[0] += map.steps[0]) {
      char* global = map.At(position);
      for (size_t part = 0; part < map.unit(); part += transfer.piece_bytes, address += transfer.piece_bytes) {
        const size_t offset = SharedOffset(fiber, Swizzled(address, map.swizzle), transfer.piece_bytes, 1);
        transfer.pieces.push_back({offset, global ? global + part : nullptr});
      }
    }
    if (!map.interleave) address = std::max<size_t>(address, row_start + map.swizzle);  // a row takes a whole span
  };
  map.im2col ? Im2colRows(map, start, row) : TiledRows(map, start, row);
  return transfer;
}

// Returns the transfer of a bulk copy, which has no map.
Cluster::Transfer Cluster::Stretch(const Fiber& fiber, long long address, long long pointer, long long bytes) {
  if (bytes <= 0 || bytes % kChunk)
    Fail(fiber, "wrong byte count", Text("starts a bulk copy of ", bytes, " bytes, not a positive multiple of 16"));
  char* global = reinterpret_cast<char*>(pointer);
  const size_t offset = SharedOffset(fiber, address, bytes, kChunk);
  RequireGlobal(fiber, global, bytes, kChunk);
  Transfer transfer{{}, kChunk, {}};
  for (long long i = 0; i < bytes; i += kChunk) transfer.pieces.push_back({offset + i, global + i});
  return transfer;
}

void Cluster::TmaLoad(Fiber& fiber, Operands x) { Load(fiber, Walk(fiber, x[0], x[1], x.subspan(4)), x[2], x[3]); }

void Cluster::BulkLoad(Fiber& fiber, Operands x) { Load(fiber, Stretch(fiber, x[0], x[1], x[2]), x[3], -1); }

void Cluster::Load(Fiber& fiber, Transfer walked, long long barrier_address, long long multicast) {
  const auto transfer = std::make_shared<const Transfer>(std::move(walked));
  const unsigned ranks = multicast < 0 ? 1 << (fiber.home - blocks_.data()) : multicast;
  for (int rank = 0; ranks >> rank; ++rank) {
    if (!(ranks >> rank & 1)) continue;
    Block& block = Peer(fiber, rank);
    MBarrier& barrier = BarrierAt(fiber, block, barrier_address);
    Touch touch = TouchBy(fiber, tw::WRITE, Engine::kTma);
    if (!barrier.expected) barrier.announcement = touch;
    barrier.started += transfer->bytes();
    Settle(barrier);
    touch.agent = barrier.agent, touch.epoch = barrier.phase + 1;
    for (const auto& piece : transfer->pieces)
      if (piece.offset % kChunk == 0) Record(block, piece.offset, kChunk, touch, fiber.clock);

    in_flight_.push_back([this, transfer, &block, &barrier, touch] {
      if (block.has_ended()) Fail(touch, "missing wait", "starts a copy into a block that returns before it lands");
      const Map& map = transfer->map;
      for (const auto& [offset, global] : transfer->pieces) {
        char* piece = block.memory + offset;
        for (size_t i = 0; i < transfer->piece_bytes; ++i)
          piece[i] = global ? global[i] : map.nan_fill ? kNanFill >> i % 2 * 8 : 0;
        if (global && map.tfloat32)
          for (size_t i = 0; i < transfer->piece_bytes; i += 4) RoundToTfloat32(piece + i);
      }
      barrier.landed += transfer->bytes();
      Settle(barrier);
    });
  }
}

void Cluster::TmaStore(Fiber& fiber, Operands x, std::optional<tw::Element> summed) {
  if (const long long least = std::ranges::min(x.subspan(2)); least < 0)
    Fail(fiber, "out-of-bounds access",
         Text("starts a TMA store at coordinate ", least, "; only loads may start below 0"));
  Transfer transfer = Walk(fiber, x[0], x[1], x.subspan(2));
  const auto& pieces = transfer.pieces;
  for (size_t i = 1; i < pieces.size(); ++i)
    if (pieces[i].offset % kChunk && pieces[i - 1].global && !pieces[i].global)
      Fail(fiber, "out-of-bounds access",
           Text("starts a TMA store that overwrites ", kChunk - pieces[i].offset % kChunk,
                " bytes past the end of a row, since the hardware writes whole 16-byte chunks"));
  Store(fiber, std::move(transfer), summed);
}

void Cluster::BulkStore(Fiber& fiber, Operands x) {
  Store(fiber, Stretch(fiber, x[0], x[1], x[2]), x.size() > 3 ? std::optional(tw::Element(x[3])) : std::nullopt);
}

void Cluster::Store(Fiber& fiber, Transfer walked, std::optional<tw::Element> summed) {
  const auto transfer = std::make_shared<const Transfer>(std::move(walked));
  const auto copy = [transfer, summed, memory = fiber.home->memory] {
    for (const auto& [offset, global] : transfer->pieces) {
      if (global && summed) Add(*summed, global, memory + offset, transfer->piece_bytes);
      if (global && !summed) std::memcpy(global, memory + offset, transfer->piece_bytes);
    }
  };
  const Touch touch = Enqueue(fiber, fiber.stores, tw::READ, Engine::kTma, copy);
  for (const auto& piece : transfer->pieces)
    if (piece.offset % kChunk == 0) Record(*fiber.home, piece.offset, kChunk, touch, fiber.clock);
}

}  // namespace tilewright::simulator
