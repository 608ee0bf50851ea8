# python experiments/language_model.py --config experiments/configs/scaled_adam.yaml --out runs/scaled --resume
epochs: 20
optim:
  name: scaled_adam
  lr: 0.03
  warmup_steps: 100
stop:
  patience: 2
  min_delta: 0.02
