# VQA-CP v2: each loss on the usual backbone and on ours, beside the controls and ReGAT's own table.
dataset: vqacp2
models: [type-prior, inverted-prior, butd, multigraph]
losses: [none, rubi, lm, lmh, rmlvqa]
baseline: butd
variants:
  question-only: {model: question-only, debias: none}
  regat no-graph: {model: regat, graph: none, fusion: ban, debias: none}
  regat implicit: {model: regat, graph: implicit, fusion: ban, debias: none}
  regat spatial: {model: regat, graph: spatial, fusion: ban, debias: none}
  regat semantic: {model: regat, graph: semantic, fusion: ban, debias: none}
  regat-ensemble: {model: regat-ensemble, fusion: ban, debias: none}
out: runs/vqacp2
