# `language: system` runs the normaudit of your own environment, which has torch and your model's packages.
- id: normaudit
  name: normaudit
  description: Finds normalization, activation and initialization faults in PyTorch models.
  entry: normaudit scan
  language: system
  files: \.(py|ipynb|ya?ml|json|toml)$
  pass_filenames: false
  require_serial: true
