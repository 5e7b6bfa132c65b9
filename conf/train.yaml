# Later entries may change the choice of earlier ones: a dataset picks a size, and a size picks an optimizer.
# Values flow only by interpolation, so whatever is typed on the command line wins.
defaults:
  - _self_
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
  - task: detect
  - logger: wandb
  - experiment: null
  - row: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
run_dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
width: ${size.width} # channels of the neck and the head
resume: null # a run folder to carry on in
genotype: null # for task=retrain
average: 0.0 # decay of a moving average of the weights, such as 0.999; 0 is none
backbone_rate: 1.0 # the share of optimizer.lr at which a pretrained backbone learns
checkpoint_minutes: 15 # besides one at the end of each epoch
init: null # a checkpoint to fine-tune; its network replaces the default one
stretch: 1.0 # multiplies the number of epochs
compile: false # torch.compile the backbone and neck for training

usual:
  mask_start: 0.5
  threshold: 0.5
  lean: { depth: 2, strides: [8, 16, 32] } # what the fast recipes cut a detector down to

loss:
  alpha: 1.0 # weight of L_norm
  beta: 10.0 # weight of the mask's loss
  lambda_ctx: 1.0 # weight of feat_orth's domain classifier
  lambda_p: 300.0 # weight of feat_orth's penalty, which lies from 0 to 1

search:
  lr: ${size.search.lr} # of the architecture's Adam
  weight_decay: 1.0e-3
  tolerance: ${size.search.tolerance} # a node settles when its z moves no more than this in an epoch
  min_epochs: ${stretched:${trainer.max_epochs},0.25}
  optimizer: { name: sgd, lr: 0.025, momentum: 0.9, weight_decay: 3.0e-4 } # of the weights

data:
  root: null
  split: val # the split that is scored
  batch_size: ${size.batch_size} # over all devices
  repeats: ${size.repeats} # passes over the data in one epoch
  crop: ${size.crop} # train on squares of this side around objects
  augment: ${size.augment} # paper, gentle, flip or none
  tile: null # train on squares of this side at the photos' own resolution, and detect tile by tile
  domains: null # an image,domain CSV file
  shifts: {} # the dataset's presets for `shift`
  holdout: 0.15 # share of train, in whole flights, that stands in for val under a shift or when there is none
  workers: auto
  paper: # the schedule that size=paper reads
    batch_size: 4
    epochs: 15
    repeats: 5
    drops_after: [11, 14]
    augment: paper

trainer:
  max_epochs: ${stretched:${size.epochs},${stretch}}
  max_steps: -1
  max_time: null
  limit_train_batches: 1.0
  limit_val_batches: 1.0
  check_val_every_n_epoch: ${size.validate_every}
  val_check_interval: null
  num_sanity_val_steps: 0
  overfit_batches: 0.0
  accumulate_grad_batches: 1
  gradient_clip_val: 10.0
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto # mixed on a GPU, single on a CPU
  deterministic: null
  log_every_n_steps: 20
  enable_progress_bar: true

hydra:
  output_subdir: null
  run:
    dir: ${run_dir}
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
  help:
    template: |
      Settings are written key=value. -m sweeps over key=a,b.

      == Choices ==
      $APP_CONFIG_GROUPS
      == Defaults ==
      $CONFIG
