version: 1
rules:
  - {match: "encoder/**", init: keep}
  - {match: "head/kernel", init: {name: normal, stddev: 1e-3}}
  - {where: {role: bias, gate: forget}, init: ones, optional: true}
  - {recipe: {name: espnet, method: xavier_uniform}}
