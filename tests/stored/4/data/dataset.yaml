name: the synthetic demo
train: train.jsonl
val: val.jsonl
