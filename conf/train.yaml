# The choices. Hydra lets a later entry pick an earlier one: a dataset picks a size, and a size picks an optimizer.
# Every value is a literal. docs/training.md says which file wins where several give one.
defaults:
  - assigner: atss
  - detector: gfl
  - head: ceasc
  - mask: amm
  - backbone: resnet18
  - neck: fpn
  - optimizer: sgd
  - schedule: steps
  - size: paper
  - recipe: paper
  - data: demo
  - shift: none
  - ood: erm
  - loss: null
  - task: detect
  - nas: null
  - logger: wandb
  - experiment: null
  - row: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  sweep:
    subdir: ${hydra.job.num}
