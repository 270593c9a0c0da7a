# A short run on the E2E data. docs/performance.md has the commands and the results.
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  lr: 5.0e-4
data:
  batch_size: 4
trainer:
  max_steps: 32
