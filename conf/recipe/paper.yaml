# @package _global_
# The papers' models, which the other defaults already describe.
defaults:
  - override /mask: amm
