// stoker's own operators, as generated code calls them. The Python file of each declares it to
// Inductor with the fields of its struct, flat and in order. Tensors are contiguous float32 unless
// said otherwise, and an absent one is null. An image is [batch][height][width][channels].
#pragma once
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "formats/table.h"
#include "ops/epilogue.h"

namespace stoker {

using Handle = AtenTensorHandle;

// An Epilogue's parts.
struct Ending {
  Handle scale, shift, residual;
  Activation activation;
  bool adds_last;
};

struct Layer {
  Handle weight;
  int64_t layout;
  Format format;
  int64_t n;
  bool has_no_sign;
  Ending ending;
};

// How a filter moves along one dimension, and the zeros before and after the image.
struct Axis {
  int64_t taps, stride, dilation, before, after;
};

struct Window {
  Axis down, across;
};

// x is [m][depth], and the result [m][n]. A row whose byte in `live` is 0 becomes zeros. If x is
// sequences of `length` rows, one that equals the one before it is not multiplied again.
struct Linear {
  Handle x, live;
  int64_t length;
  Layer layer;
};
void linear(const Linear&, Handle* out);

// The rows of x up to each of the int32 `ends` are multiplied by a weight of their own.
struct Experts {
  Handle x, ends;
  Layer layer;
};
void experts(const Experts&, Handle* out);

// [batch][m][depth] by [batch][depth][n], or by [batch][n][depth]. Only their rows are contiguous.
struct Batched {
  Handle x, weight;
  int64_t layout;
};
void batched(const Batched&, Handle* out);

// [batch][rows][columns] as [batch][columns][rows].
struct Turn {
  Handle x;
};
void turn(const Turn&, Handle* out);

// `first` is applied to x. A packed weight has its groups outermost.
struct Convolve {
  Handle x;
  Activation first;
  int64_t groups;
  Window window;
  Layer layer;
};
void convolve(const Convolve&, Handle* out);

// The filter is [height][width][channels of a group][channels]. A vector holds whole groups. Before
// and after it may come a 1x1 convolution.
struct Depthwise {
  Handle x;
  Layer expand;
  Handle filter;
  Window window;
  Ending ending;
  Layer project;
};
void depthwise(const Depthwise&, Handle* out);

// The second half of a transposed convolution. Each pixel of `patches` is [groups][taps][channels].
struct Overlap {
  Handle patches;
  int64_t groups, height, width;
  Window window;
  Ending ending;
};
void overlap(const Overlap&, Handle* out);

// `gradient` is [batch][n][height][width], and the result [n][taps][channels of a group].
struct FilterGradient {
  Handle x, gradient;
  int64_t groups;
  Window window;
};
void filter_gradient(const FilterGradient&, Handle* out);

// Bilinear, by powers of two and without aligned corners, so that no coordinate is rounded.
struct Enlarge {
  Handle x;
  int64_t down, across;
  Ending ending;
};
void enlarge(const Enlarge&, Handle* out);

// Each row of [m][n] by itself.
struct LayerNorm {
  Handle x, weight, bias;
  double epsilon;
};
void layer_norm(const LayerNorm&, Handle* out);

// x is [batch][pixels][channels].
struct GroupNorm {
  Handle x;
  int64_t groups;
  double epsilon;
  Ending ending;
};
void group_norm(const GroupNorm&, Handle* out);

// Each is [batch][heads][length][size], with any strides but the last. The result is
// [batch][length][heads][size]. attention.h explains the rest.
struct Attend {
  Handle query, key, value;
  Format format;
  Handle adds, shows;
  bool causal;
  double scale, cap, fill;
  bool is_softmax;
};
void attend(const Attend&, Handle* out);

// `sums` is the logarithm of each softmax's sum. The gradients of the keys and the values come as
// [batch][heads][size][keys].
struct AttendBackward {
  Attend forward;
  Handle result, gradient, sums;
};
void attend_backward(const AttendBackward&, Handle* of_query, Handle* of_key, Handle* of_value);

// x is [rows][features] with batch sizes, and [time][batch][features] without.
struct Recur {
  struct Direction {
    Handle input_weight, state_weight, input_bias, state_bias, projection;
  };
  Handle x, batch_sizes, h, c;
  int64_t mode, layout;
  Format input_format, state_format, projection_format;
  Direction forward, backward;
};
void recur(const Recur&, Handle* out, Handle* h, Handle* c);

}  // namespace stoker
