// stoker's own operators, as generated code calls them. kernels.py declares each to
// Inductor. Tensors are contiguous unless said otherwise, and an absent one is null. A weight may
// have fewer bits, which its dtype says.
#pragma once
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace stoker {

using Handle = AtenTensorHandle;

// x is [m][depth], and the result [m][n].
void linear(Handle x, Handle weight, int64_t layout, int64_t n, Handle scale, Handle shift,
            Handle residual, bool relu, bool has_no_sign, Handle* out);

// x and the result are [batch][height][width][channels].
void convolve(Handle x, Handle weight, int64_t layout, int64_t n, Handle scale, Handle shift,
              Handle residual, bool relu, bool has_no_sign, int64_t kernel_h, int64_t kernel_w,
              int64_t stride_h, int64_t stride_w, int64_t pad_h, int64_t pad_w, int64_t dilation_h,
              int64_t dilation_w, Handle* out);

// Each is [batch][heads][length][size], with any strides but the last. The result is
// [batch][length][heads][size]. attention.h explains the rest.
void attend(Handle query, Handle key, Handle value, Handle mask, bool causal, double scale,
            double cap, double fill, bool is_softmax, Handle* out);

// x is [rows][features] with batch sizes, and [time][batch][features] without. Each direction has
// five weights: for the input and the state, their biases, and a projection.
void recur(Handle x, Handle batch_sizes, Handle h0, Handle c0, int64_t mode, int64_t layout,
           Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle, Handle,
           Handle* out, Handle* h, Handle* c);

}  // namespace stoker
