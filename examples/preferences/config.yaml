# Both stages of the example in docs/performance.md, which has the commands and the results.
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
data:
  train: train.json
  val: val.json
  shuffle: false  # so that with_trl.py sees the same batches
schedule:
  min_lr: 0
task:
  max_rows: 0
trainer:
  max_steps: 30
  val_check_interval: 30
