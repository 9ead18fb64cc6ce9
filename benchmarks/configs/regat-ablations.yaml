# ReGAT's ablations on VQA v2 val, with the controls that its paper lacks.
# For its other fusions, add `--fusion ban --out runs/regat-ban`, and likewise mutan.
dataset: vqa2
models: [regat, regat-ensemble]
graphs: [none, implicit, spatial, semantic]
controls: [none, no-edges, shuffled-edges, shuffled-labels]
variants:
  implicit, not adaptive: {model: regat, control: none, graph: implicit, options: {question_adaptive: false}}
  spatial, not adaptive: {model: regat, control: none, graph: spatial, options: {question_adaptive: false}}
  semantic, not adaptive: {model: regat, control: none, graph: semantic, options: {question_adaptive: false}}
  spatial, no attention: {model: regat, control: none, graph: spatial, options: {attention: false}}
  semantic, no attention: {model: regat, control: none, graph: semantic, options: {attention: false}}
  spatial, neither: {model: regat, control: none, graph: spatial, options: {attention: false, question_adaptive: false}}
  semantic, neither: {model: regat, control: none, graph: semantic, options: {attention: false, question_adaptive: false}}
out: runs/regat-ablations
