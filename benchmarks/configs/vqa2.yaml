# Every model on VQA v2 val, at the papers' sizes and recipes.
dataset: vqa2
models: [question-only, butd, updown, pythia, ban, mutan, dfaf, mcan, regat-ensemble, multigraph]
baseline: butd
variants:
  regat implicit: {model: regat, graph: implicit}
  regat spatial: {model: regat, graph: spatial}
  regat semantic: {model: regat, graph: semantic}
out: runs/vqa2
