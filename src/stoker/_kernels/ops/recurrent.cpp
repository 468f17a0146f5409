// One layer of an LSTM, GRU or plain RNN, in one or both directions.
#include <vector>

#include "arch/functions.h"
#include "ops/tensors.h"

namespace stoker {
namespace {

// As MODES in _ops/recurrent.py.
enum Mode : int64_t { kTanh, kRelu, kGru, kLstm };

// One sequence's step. `given` is the input's share of the gates, and `kept` the state's.
void cell(Mode mode, int64_t size, const float* given, const float* kept, float* h, float* c) {
  for (int64_t at = 0; at < size; at += kLanes) {
    const int64_t left = size - at;
    const auto of = [&](const float* gates, int gate) { return load(gates + gate * size + at, left); };
    const auto both = [&](int gate) { return of(given, gate) + of(kept, gate); };
    Vec next;
    if (mode == kLstm) {
      const Vec memory = sigmoid(both(1)) * load(c + at, left) + sigmoid(both(0)) * tanh(both(2));
      store(c + at, memory, left);
      next = sigmoid(both(3)) * tanh(memory);
    } else if (mode == kGru) {
      const Vec fresh = tanh(of(given, 2) + sigmoid(both(0)) * of(kept, 2));
      next = (load(h + at, left) - fresh) * sigmoid(both(1)) + fresh;
    } else {
      next = mode == kTanh ? tanh(both(0)) : both(0) < 0 ? Vec{} : both(0);
    }
    store(h + at, next, left);
  }
}

// The row at which each step starts, and then the number of rows.
std::vector<int64_t> step_starts(Handle x, Handle batch_sizes, int64_t batch) {
  const int64_t steps = sizes_of(batch_sizes ? batch_sizes : x)[0];
  const int64_t* sizes = data_of<int64_t>(batch_sizes);
  std::vector<int64_t> starts = {0};
  bool fits = steps > 0 && (sizes ? sizes[0] : sizes_of(x)[1]) == batch;
  for (int64_t step = 0; fits && step < steps; step++) {
    fits = !sizes || (sizes[step] > 0 && (step == 0 || sizes[step] <= sizes[step - 1]));
    starts.push_back(starts.back() + (sizes ? sizes[step] : batch));
  }
  if (!fits || (sizes && starts.back() != sizes_of(x)[0]))
    throw std::runtime_error("a sequence is empty, or its batch sizes do not fit its data");
  return starts;
}

}  // namespace

void recur(const Recur& call, Handle* out, Handle* h_out, Handle* c_out) {
  const Handle x = call.x, batch_sizes = call.batch_sizes, h0 = call.h, c0 = call.c;
  const int64_t mode = call.mode, layout = call.layout;
  const int64_t directions = sizes_of(h0)[0], batch = sizes_of(h0)[1], state = sizes_of(h0)[2];
  const int64_t hidden = c0 ? sizes_of(c0)[2] : state, features = sizes_of(x)[batch_sizes ? 1 : 2];
  const int64_t gates = hidden * (mode == kLstm ? 4 : mode == kGru ? 3 : 1);
  const std::vector<int64_t> starts = step_starts(x, batch_sizes, batch);
  const int64_t steps = starts.size() - 1, rows = starts.back(), width = directions * state;
  float* const result =
      batch_sizes ? allocate({rows, width}, out) : allocate({steps, batch, width}, out);
  // A sequence's state is updated in place while it lasts, and so ends as its last.
  float* const h = allocate({directions, batch, state}, h_out);
  float* const c = c0 ? allocate({directions, batch, hidden}, c_out) : allocate({int64_t{0}}, c_out);
  if (batch == 0) return;
  std::copy_n(data_of(h0), directions * batch * state, h);
  if (c0) std::copy_n(data_of(c0), directions * batch * hidden, c);

  // Sequences are independent, so each thread takes some through every step and never waits.
  const int threads = threads_for(rows * gates * state);
  const int64_t slices = std::clamp<int64_t>(threads / directions, 1, ceil_div(batch, kRows));
  const int64_t most = ceil_div(batch, slices);
  const auto product = [&](Handle weight, Format format, Handle bias, int64_t n, int64_t depth) {
    return product_of({weight, layout, format, n, false, {.shift = bias}}, most, depth, nullptr, nullptr);
  };
  const Scratch given(directions * rows * gates);
  Product recurrences[2], projections[2];
  std::vector<Scratch> packed;
  int64_t spare = 0;
  for (int64_t d = 0; d < directions; d++) {
    const Recur::Direction& own = d ? call.backward : call.forward;
    Product inputs = product(own.input_weight, call.input_format, own.input_bias, gates, features);
    inputs.m = rows, inputs.x = data_of(x), inputs.out = given.get() + d * rows * gates;
    multiply(inputs);
    recurrences[d] = product(own.state_weight, call.state_format, own.state_bias, gates, state);
    projections[d] = product(own.projection, call.projection_format, nullptr, state, hidden);
    for (Product* each : {recurrences + d, projections + d}) {
      if (each->w && !each->is_ready() && !(layout == kPacked && each->is_rounded()))
        pack(*each, packed.emplace_back(each->packed_size()).get(), threads);
      spare = std::max(spare, each->scratch_size());
    }
  }

  const int64_t floats = most * (gates + hidden) + spare;
  share(directions * slices, threads, floats, [&](int64_t index, float* scratch) {
    float* const kept = scratch + spare;
    const int64_t d = index % directions, first = index / directions * most;
    float *const unprojected = kept + most * gates, *const own = h + (d * batch + first) * state;
    Product recurrence = recurrences[d], projection = projections[d];
    recurrence.x = projection.out = own, recurrence.out = kept, projection.x = unprojected;
    for (int64_t turn = 0; turn < steps; turn++) {
      const int64_t step = d ? steps - 1 - turn : turn, row = starts[step] + first;
      const int64_t count = recurrence.m = projection.m = std::min(most, starts[step + 1] - row);
      multiply_here(recurrence, scratch);
      for (int64_t i = 0; i < count; i++)
        cell(Mode(mode), hidden, given.get() + (d * rows + row + i) * gates, kept + i * gates,
             (projection.w ? unprojected : own) + i * hidden,
             c0 ? c + (d * batch + first + i) * hidden : nullptr);
      if (projection.w) multiply_here(projection, scratch);
      for (int64_t i = 0; i < count; i++)
        std::copy_n(own + i * state, state, result + (row + i) * width + d * state);
    }
  });
}

}  // namespace stoker
