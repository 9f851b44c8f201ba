// The recurrent weight is packed once, into panels that each serve a few hidden units. A CellTile
// is a few sequences at one step by one panel: a matmul, with the gates as its epilogue while its
// sums are in cache.

#include "stoker/kernels/recurrent.h"

#include <algorithm>
#include <array>

#include "stoker/kernels/cpu/fma_tile.h"
#include "stoker/kernels/cpu/math.h"
#include "stoker/kernels/threads.h"

namespace stoker::kernels {
namespace {

/// A panel is 64 columns wide: 16 units of each gate going forward, and 64 units going back.
constexpr int64_t kForwardUnits = 16;
constexpr int64_t kBackwardUnits = 64;

Vec sigmoid(Vec x) {
  const Vec small = exp(-abs(x));
  return (x < 0.0F ? small : splat(1)) / (1.0F + small);
}

struct CellTile {
  int64_t direction;
  int64_t panel;
  int64_t first;  ///< The first of its sequences.
  int64_t count;
  int64_t row;         ///< The first sequence's, at this step.
  int64_t next_row;    ///< And at the direction's next step,
  int64_t continuing;  ///< which so many of the tile's sequences reach.
};

/// Calls `work(tile)` for every tile, each after those that it depends on.
void for_each_cell_tile(const Sequences& sequences, int64_t directions, int64_t panels,
                        bool is_backward, const auto& work) {
  const int64_t steps = sequences.steps();
  const auto step_at = [&](int64_t direction, int64_t turn) {
    return (direction == 1) == is_backward ? turn : steps - 1 - turn;
  };
  const auto run = [&](int64_t direction, int64_t step, int64_t panel, int64_t first, int64_t end) {
    const int64_t count = std::min(end, sequences.rows_at(step)) - first;
    if (count <= 0) return;
    const int64_t next = direction == 0 ? step + 1 : step - 1;
    const bool is_last = next < 0 || next == steps;
    work(CellTile{direction, panel, first, count, sequences.starts[step] + first,
                  is_last ? 0 : sequences.starts[next] + first,
                  is_last ? 0 : std::clamp<int64_t>(sequences.rows_at(next) - first, 0, count)});
  };

  // While each thread can keep the whole weight in its L2 cache, none need wait for another.
  constexpr int64_t kCachedFloats = (kIsa == Isa::avx512 ? 640 : 320) * 1024 / sizeof(float);
  if (gates_of(sequences.cell) * sequences.hidden * sequences.hidden <= kCachedFloats) {
    const int64_t batch = sequences.rows_at(0);
    const int64_t tasks = round_up(directions * divide_up(batch, kTileRows), thread_count());
    const int64_t groups = std::min(batch, divide_up(tasks, directions));
    return for_each_task(directions * groups, [&](int64_t task) {
      const int64_t direction = task / groups;
      const int64_t group = task % groups;
      for (int64_t turn = 0; turn < steps; ++turn) {
        for (int64_t panel = 0; panel < panels; ++panel) {
          run(direction, step_at(direction, turn), panel, batch * group / groups,
              batch * (group + 1) / groups);
        }
      }
    });
  }

  // Else there is a barrier after each step, and each thread goes back to the same panels.
  for (int64_t turn = 0; turn < steps; ++turn) {
    const int64_t most = std::max(sequences.rows_at(step_at(0, turn)),
                                  sequences.rows_at(step_at(directions - 1, turn)));
    const int64_t min_tasks = directions * panels * divide_up(most, kTileRows);
    const int64_t groups = std::clamp(round_up(min_tasks, thread_count()) / (directions * panels),
                                      divide_up(most, kTileRows), divide_up(most, 2));
    for_each_task(directions * panels * groups, [&](int64_t task) {
      const int64_t direction = task / (panels * groups);
      const int64_t step = step_at(direction, turn);
      const int64_t rows = sequences.rows_at(step);
      const int64_t own_groups = divide_up(groups * rows, most);
      const int64_t group = task % groups;
      run(direction, step, task / groups % panels, rows * group / own_groups,
          rows * (group + 1) / own_groups);
    });
  }
}

template <Cell Kind>
constexpr int64_t kGatesOf = gates_of(Kind);  // NOLINT(modernize-avoid-c-style-cast): no cast.

/// One vector of each gate of a row.
template <Cell Kind>
using Gates = std::array<Vec, kGatesOf<Kind>>;

template <Cell Kind>
Gates<Kind> load_gates(const float* first, int64_t stride, int64_t count) {
  Gates<Kind> gates;
#pragma GCC unroll 4
  for (int gate = 0; gate < kGatesOf<Kind>; ++gate)
    gates[gate] = load(first + gate * stride, count);
  return gates;
}

template <Cell Kind>
void store_gates(float* first, int64_t stride, const Gates<Kind>& gates, int64_t count) {
#pragma GCC unroll 4
  for (int gate = 0; gate < kGatesOf<Kind>; ++gate)
    store(first + gate * stride, gates[gate], count);
}

/// Asks for a tile's part of arrays that it will want once its matmul is done.
struct CellTilePrefetcher {
  /// The array's rows are `parts` x `hidden` wide.
  void operator()(const float* array, int64_t row, int64_t parts = 1) const {
    prefetch(array + row * parts * hidden + unit, hidden, rows * parts, units);
  }

  int64_t hidden, rows, unit, units;
};

template <Cell Kind>
[[gnu::flatten]] void step_forward(const Recurrence& job, const CellTile& tile,
                                   const float* panel) {
  constexpr int64_t kGates = gates_of(Kind);
  constexpr int64_t kWidth = kGates * kForwardUnits;
  const Recurrence::Direction own = job.directions[tile.direction];
  const int64_t hidden = job.sequences.hidden;
  const int64_t first_unit = tile.panel * kForwardUnits;
  const int64_t units = std::min(kForwardUnits, hidden - first_unit);
  const CellTilePrefetcher fetch{hidden, tile.count, first_unit, units};
  fetch(own.gates, tile.row, kGates);
  fetch(own.previous, tile.next_row);
  fetch(own.memory, Kind == Cell::lstm ? tile.next_row : tile.row);
  const int64_t output_width = std::ssize(job.directions) * hidden;
  float* const outputs = job.output + tile.row * output_width + tile.direction * hidden;
  prefetch(outputs + first_unit, output_width, tile.count, units);
  alignas(64) std::array<float, kTileRows * kWidth> sums;
  multiply({.rows = tile.count,
            .columns = kWidth,
            .depth = hidden,
            .a = {own.previous + tile.row * hidden, hidden},
            .b = panel,
            .b_stride = kWidth,
            .c = sums.data(),
            .c_stride = kWidth,
            .addend = panel + hidden * kWidth});

  for (int64_t k = 0; k < tile.count; ++k) {
    const int64_t row = tile.row + k;
    const bool continues = k < tile.continuing;
    const int64_t next = (continues ? tile.next_row + k : tile.first + k) * hidden;
    float* const next_hidden = (continues ? own.previous : own.last_hidden) + next;
    for_each_vector(first_unit, first_unit + units, [&](int64_t unit, int64_t count) {
      float* const gates = own.gates + row * kGates * hidden + unit;
      float* const memory = own.memory + row * hidden + unit;
      const auto x = load_gates<Kind>(gates, hidden, count);
      const auto h = load_gates<Kind>(&sums[k * kWidth + unit - first_unit], kForwardUnits, kLanes);
      Vec state;
      if constexpr (Kind == Cell::lstm) {
        const Vec input = sigmoid(x[0] + h[0]);
        const Vec forget = sigmoid(x[1] + h[1]);
        const Vec candidate = tanh(x[2] + h[2]);
        const Vec out = sigmoid(x[3] + h[3]);
        const Vec cell = forget * load(memory, count) + input * candidate;
        state = out * tanh(cell);
        store_gates<Kind>(gates, hidden, {input, forget, candidate, out}, count);
        store((continues ? own.memory : own.last_cell) + next + unit, cell, count);
      } else {
        const Vec reset = sigmoid(x[0] + h[0]);
        const Vec update = sigmoid(x[1] + h[1]);
        const Vec candidate = tanh(x[2] + reset * h[2]);
        state = candidate + update * (load(own.previous + row * hidden + unit, count) - candidate);
        store_gates<Kind>(gates, hidden, {reset, update, candidate}, count);
        store(memory, h[2], count);
      }
      store(outputs + k * output_width + unit, state, count);
      store(next_hidden + unit, state, count);
    });
  }
}

template <Cell Kind>
[[gnu::flatten]] void step_backward(const RecurrenceBackward& job, const CellTile& tile,
                                    const float* panel) {
  const RecurrenceBackward::Direction own = job.directions[tile.direction];
  const int64_t hidden = job.sequences.hidden;
  const int64_t width = gates_of(Kind) * hidden;
  const int64_t first_unit = tile.panel * kBackwardUnits;
  const int64_t units = std::min(kBackwardUnits, hidden - first_unit);
  const CellTilePrefetcher fetch{hidden, tile.count, first_unit, units};
  fetch(own.gates, tile.row, gates_of(Kind));
  fetch(own.memory, tile.row);
  fetch(own.of_state_share, tile.row, gates_of(Kind));
  TileMatmul from_next{.rows = tile.continuing,
                       .columns = units,
                       .depth = width,
                       .a = {own.of_state_share + tile.next_row * width, width},
                       .b = panel,
                       .b_stride = kBackwardUnits,
                       .c = own.hidden_gradient + tile.first * hidden + first_unit,
                       .c_stride = hidden};
  if (tile.continuing > 0) multiply(from_next.accumulate());

  for (int64_t k = 0; k < tile.count; ++k) {
    const int64_t row = tile.row + k;
    const int64_t in_output = (row * std::ssize(job.directions) + tile.direction) * hidden;
    for_each_vector(first_unit, first_unit + units, [&](int64_t unit, int64_t count) {
      const int64_t in_state = (tile.first + k) * hidden + unit;
      const int64_t in_gates = row * width + unit;
      const Vec memory = load(own.memory + row * hidden + unit, count);
      Vec of_state = load(own.hidden_gradient + in_state, count);
      if (job.output_gradient) of_state += load(job.output_gradient + in_output + unit, count);
      if constexpr (Kind == Cell::lstm) {
        const auto [input, forget, candidate, out] =
            load_gates<Kind>(own.gates + in_gates, hidden, count);
        const Vec squashed = tanh(forget * memory + input * candidate);
        const Vec of_cell = load(own.cell_gradient + in_state, count) +
                            of_state * out * (1.0F - squashed * squashed);
        store_gates<Kind>(own.of_state_share + in_gates, hidden,
                          {of_cell * candidate * input * (1.0F - input),
                           of_cell * memory * forget * (1.0F - forget),
                           of_cell * input * (1.0F - candidate * candidate),
                           of_state * squashed * out * (1.0F - out)},
                          count);
        store(own.cell_gradient + in_state, of_cell * forget, count);
        store(own.hidden_gradient + in_state, Vec{}, count);
      } else {
        const auto [reset, update, candidate] =
            load_gates<Kind>(own.gates + in_gates, hidden, count);
        const Vec previous = load(own.previous + row * hidden + unit, count);
        const Vec of_new = of_state * (1.0F - update) * (1.0F - candidate * candidate);
        const Vec of_reset = of_new * memory * reset * (1.0F - reset);
        const Vec of_update = of_state * (previous - candidate) * update * (1.0F - update);
        store_gates<Kind>(own.of_input_share + in_gates, hidden, {of_reset, of_update, of_new},
                          count);
        store_gates<Kind>(own.of_state_share + in_gates, hidden,
                          {of_reset, of_update, of_new * reset}, count);
        store(own.hidden_gradient + in_state, of_state * update, count);
      }
    });
  }
}

}  // namespace

template <>
void Recurrence::run<kIsa>() const {
  const int64_t hidden = sequences.hidden;
  const int64_t gates = gates_of(sequences.cell);
  const int64_t width = gates * kForwardUnits;
  const int64_t panels = divide_up(hidden, kForwardUnits);
  const int64_t panel_size = (hidden + 1) * width;  // The bias is the last row.
  const auto packed = allocate_floats(std::ssize(directions) * panels * panel_size);
  for_each_task(std::ssize(directions) * panels * gates, [&](int64_t task) {
    const Direction& own = directions[task / gates / panels];
    const int64_t unit = task / gates % panels * kForwardUnits;
    const int64_t units = std::min(kForwardUnits, hidden - unit);
    const int64_t first = task % gates * hidden + unit;
    float* const to = packed.get() + task / gates * panel_size + task % gates * kForwardUnits;
    for (int64_t row = units < kForwardUnits ? 0 : hidden; row <= hidden; ++row) {
      std::fill_n(to + row * width, kForwardUnits, 0.0F);
    }
    pack(Matrix{own.weight + first * hidden, 1, hidden}, hidden, units, to, width);
    if (own.bias) std::copy_n(own.bias + first, units, to + hidden * width);
  });

  const auto step =
      sequences.cell == Cell::lstm ? step_forward<Cell::lstm> : step_forward<Cell::gru>;
  for_each_cell_tile(
      sequences, std::ssize(directions), panels, /*is_backward=*/false, [&](const CellTile& tile) {
        step(*this, tile, packed.get() + (tile.direction * panels + tile.panel) * panel_size);
      });
}

template <>
void RecurrenceBackward::run<kIsa>() const {
  const int64_t hidden = sequences.hidden;
  // A single step sends nothing back through the weight here.
  const int64_t depth = sequences.steps() > 1 ? gates_of(sequences.cell) * hidden : 0;
  const int64_t panels = divide_up(hidden, kBackwardUnits);
  const int64_t panel_size = depth * kBackwardUnits;
  const auto packed = allocate_floats(std::ssize(directions) * panels * panel_size);
  constexpr int64_t kRun = 32;
  const int64_t runs = divide_up(depth, kRun);
  for_each_task(std::ssize(directions) * panels * runs, [&](int64_t task) {
    const int64_t unit = task / runs % panels * kBackwardUnits;
    const int64_t top = task % runs * kRun;
    pack(Matrix{directions[task / runs / panels].weight + top * hidden + unit, hidden},
         std::min(kRun, depth - top), std::min(kBackwardUnits, hidden - unit),
         packed.get() + task / runs * panel_size + top * kBackwardUnits, kBackwardUnits);
  });

  const auto step =
      sequences.cell == Cell::lstm ? step_backward<Cell::lstm> : step_backward<Cell::gru>;
  for_each_cell_tile(
      sequences, std::ssize(directions), panels, /*is_backward=*/true, [&](const CellTile& tile) {
        step(*this, tile, packed.get() + (tile.direction * panels + tile.panel) * panel_size);
      });
}

}  // namespace stoker::kernels
