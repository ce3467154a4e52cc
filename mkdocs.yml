site_name: ekfac
site_description: K-FAC and EKFAC preconditioners for PyTorch
theme:
  name: readthedocs
nav:
  - Start here: index.md
  - Guides:
      - Replace AdamW: replace-adamw.md
      - Add a preconditioner: preconditioner.md
      - Find influential examples: influence.md
      - Get error bars: error-bars.md
      - Scale out: scaling.md
      - Trainers: trainers.md
      - Troubleshooting: troubleshooting.md
  - Background:
      - How AutoKFAC works: how-autokfac-works.md
      - The mathematics: mathematics.md
      - Benchmarks: benchmarks.md
  - Reference:
      - Supported models and loops: support.md
      - The curvature matrix: curvature-matrix.md
      - On a GPU: gpus.md
      - Checkpoints: checkpoints.md
      - New layers and methods: extending.md
      - Migration: migration.md
      - API reference: api.md
markdown_extensions:
  - tables
  - fenced_code
validation:
  anchors: warn
plugins:
  - search
