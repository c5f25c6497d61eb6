version: 1
rules:
  - {paths: [blocks/qkv/kernel], parts: [{name: normal, stddev: 0.176777}, {name: normal, stddev: 0.353553}, {name: normal, stddev: 0.353553}, {name: normal, stddev: 0.176777}, {name: normal, stddev: 0.353553}, {name: normal, stddev: 0.353553}], layout: {shape: [8, 2, 24], weight: {shape: [8, 24], in_axes: [0], out_axes: [1], groups: 1, stack_axes: [1]}, fused: {axis: 1, repeats: 2, sizes: [4, 4, 4], labels: [query, key, value]}}}
  - {paths: [Dense_3/kernel], init: {name: auto.mirrored, init: {name: orthogonal}}, layout: {shape: [4, 4], weight: {shape: [4, 4], in_axes: [0], out_axes: [1], groups: 1}}}
  - {paths: [Dense_4/kernel], init: {name: auto.zero_sum, init: {name: orthogonal, scale: 4.80131}}, layout: {shape: [4, 4], weight: {shape: [4, 4], in_axes: [0], out_axes: [1], groups: 1}}}
  - {paths: [ConvTranspose_0/kernel], init: he_uniform, layout: {shape: [4, 4, 4, 4], weight: {shape: [4, 4, 4, 4], in_axes: [2], out_axes: [3], groups: 1, transposed_stride: 4, own_taps: [2.0, 2.0]}}}
  - {paths: [Conv_0/kernel], init: {name: he_uniform, mode: fan_out}, layout: {shape: [3, 3, 1, 4], weight: {shape: [3, 3, 1, 4], in_axes: [2], out_axes: [3], groups: 2, own_taps: [1.0, 1.0]}}}
  - {paths: [Conv_1/kernel], init: identity, layout: {shape: [3, 3, 4, 4], weight: {shape: [3, 3, 4, 4], in_axes: [2], out_axes: [3], groups: 1, own_taps: [1.0, 1.0]}}}
  - {paths: [lstm/linear/b], init: {name: uniform, low: -0.5, high: 0.5}, layout: {shape: [16], weight: {shape: [16], kernel: {shape: [4, 4], in_axes: [0], out_axes: [1], groups: 1, fused_gates: 4}}, gates: [input, cell, forget, output]}}
  - {paths: [lstm/linear/w], init: {name: uniform, low: -0.5, high: 0.5}, layout: {shape: [12, 16], weight: {shape: [12, 16], in_axes: [0], out_axes: [1], groups: 1, fused_gates: 4}, gates: [input, cell, forget, output], rows: [[kernel, 8], [recurrent_kernel, 4]]}}
  - {paths: [Dense_0/kernel], init: {name: normal, stddev: 1.0}, layout: {shape: [8, 8], weight: {shape: [8, 8], in_axes: [0], out_axes: [1], groups: 1}}}
  - {paths: [WeightNorm_0/Dense_0/kernel/scale], init: plan.kernel_norm, layout: {shape: [8], weight: {shape: [8]}, magnitude: {kernel: Dense_0/kernel, axes: [1]}}}
