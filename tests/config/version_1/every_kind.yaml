version: 1
rules:
  - {regex: '(?i)dense_\d+', init: {name: blend, init: {name: he_normal, mode: fan_out}, shrink: 0.5, perturb: 1.0e-05}}
  - {all: [{any: [{where: {path: größe/**, role: [bias, scale]}}, '1']}, {not: {where: {layer: norm}}}], init: zeros, fallback: true}
  - {match: embed/*, init: {name: with_rows, init: {name: truncated_normal, stddev: 1, upper: inf}, rows: {'0': {name: keep}}}}
  - {match: '**/qkv/kernel', init: {name: blocks, inits: [{name: compat.torch.xavier_uniform, gain: 2.0}, {name: compat.torch.xavier_uniform, gain: 2.0}, {name: compat.torch.xavier_uniform, gain: 2.0}]}}
  - {recipe: {name: torch_default}}
  - {recipe: {name: keras_default}}
  - {recipe: {name: bert, stddev: 0.01, truncated: true}}
  - {where: {role: bias}, init: zeros, optional: true, fallback: true}
  - {where: {role: scale, layer: norm}, init: ones, optional: true, fallback: true}
  - {recipe: {name: gpt2, num_layers: 12, residual: {any: ['**/out/*', '**/down/*']}}}
  - {recipe: {name: llama, residual: {regex: 'w[o2]'}, head: null}}
  - {recipe: {name: resnet, last_norm: {where: {path: '**/bn3/*'}}}}
  - {recipe: {name: mup, base: {name/kernel: [2, 3]}, readout: name/*}}
  - {recipe: {name: forget_bias, value: 2}}
  - {recipe: {name: espnet, method: chainer, forget_bias: 2, quirks: true}}
