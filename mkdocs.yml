site_name: ekfac
site_description: K-FAC and EKFAC preconditioners for PyTorch
theme:
  name: readthedocs
nav:
  - Start here: index.md
  - Choosing and tuning: tuning.md
  - Models and loops: support.md
  - The mathematics: mathematics.md
  - Checkpoints: checkpoints.md
  - On a GPU: gpus.md
  - Scaling out: scaling.md
  - Influence, uncertainty and sampling: curvature.md
  - A stored index: stored-index.md
  - New layers and methods: extending.md
  - Migration: migration.md
  - Questions: questions.md
  - Benchmarks: benchmarks.md
  - API reference: api.md
markdown_extensions:
  - tables
  - fenced_code
validation:
  anchors: warn
plugins:
  - search
